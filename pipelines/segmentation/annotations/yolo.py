"""YOLO: a text file of polygons for each image, and a YAML file of names and splits."""

from pathlib import Path
from typing import Dict, Iterator, List, Optional, Sequence, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.segmentation.annotations.folder import Folder, folded
from gradwire.pipelines.segmentation.annotations.shapes import (
    SLACK,
    Drawing,
    Shape,
    later_on_top,
    require_boxes,
    shape_of,
    smaller_on_top,
)
from gradwire.pipelines.segmentation.annotations.yolo_splits import (
    Settings,
    read_settings,
    splits_of,
)
from gradwire.pipelines.segmentation.classes import MOST_CLASSES, Classes, clean_name
from gradwire.pipelines.segmentation.pairing import split_named
from gradwire.pipelines.segmentation.samples import FolderLayout, ImageFiles
from gradwire.text import read_lines, read_text

_NAMES_FILE = "classes.txt"
_KEYPOINTS = (
    "is a box with keypoints, not an outline. Export the data for segmentation or, to use the "
    "boxes, give `kpt_shape` in the YAML file."
)


def label_files(folder: Folder) -> Dict[Path, Path]:
    """By image: at its own path with `labels` for the last `images`, or else beside it."""
    texts = {folded(path): path for path in folder.with_suffix(".txt")}
    found = {}
    for image in folder.images:
        beside = folded(image.with_suffix(".txt"))
        before, images, after = beside.rpartition("/images/")
        text = texts.get(f"{before}/labels/{after}") if images else None
        if text or beside in texts:
            found[image] = text or texts[beside]
    return found


def is_yolo(folder: Folder) -> bool:
    """Text beside an image may be anything, unless a file names the classes."""
    labels = label_files(folder)
    has_names = folder.with_suffix(".yaml", ".yml") or _names_files(folder)
    return any(has_names or text.parent != image.parent for image, text in labels.items())


def yolo_layout(folder: Folder) -> FolderLayout:
    labels, (path, settings) = label_files(folder), _settings(folder)
    names = _names(folder, path, settings)
    splits = splits_of(folder, path, settings) if path else {}
    if not splits:
        homes = {image.parent for image in labels}
        splits = {
            image: folder.split_of(image)
            for image in folder.images
            if image.parent in homes or "/images/" in folded(f"/{image.relative_to(folder.root)}")
        }
    # No label is a clean image, but a split without any has not been labelled.
    labelled = {splits[image] for image in labels if image in splits}
    splits = {image: split for image, split in splits.items() if split in labelled}
    lacking = [key for key in settings if split_named(key) not in (None, *labelled)]
    left = [image for image in labels if image not in splits]
    is_val_lost = None not in labelled and "val" in map(split_named, lacking)
    if left and is_val_lost and not folder.is_version_1:
        raise DataError(
            f"{path}: `val` leads to no labelled images, and no split has {left[0]}. Correct it, "
            "or remove it to hold out some of the training images."
        )
    used = set(labels.values())
    homes = {text.parent for text in used if "labels" in map(folded, text.parts)}
    for text in folder.with_suffix(".txt"):
        if text.parent in homes and text not in used and folded(text.name) != _NAMES_FILE:
            folder.bad.report(f"{text}: no image has the name of these labels.")
    shapes: Dict[Path, List[Shape]] = {}
    is_pose = "kpt_shape" in settings
    for image in splits:
        with folder.bad.reporting():
            found = _shapes(labels[image], names, folder, is_pose) if image in labels else ()
            shapes[image] = list(found)
    every = [shape for each in shapes.values() for shape in each]
    _refuse_keypoints(every)
    seen = sorted({shape.label for shape in every}, key=lambda name: (len(name), name))
    paint = later_on_top if folder.is_version_1 else smaller_on_top
    classes = Classes(names.values() if names else seen, path or folder.root)
    records = []
    for image, each in shapes.items():
        drawing = Drawing(each, paint, classes.number, is_relative=True)
        records.append(ImageFiles(image, None, splits[image], paint=drawing))
    notes = [f"`{key}` gives no labelled images of its own" for key in lacking]
    return FolderLayout("YOLO", records, notes + folder.unused(splits), classes.names)


def _settings(folder: Folder) -> Tuple[Optional[Path], Settings]:
    every = {path: read_settings(path) for path in folder.with_suffix(".yaml", ".yml")}
    split = {path: one for path, one in every.items() if isinstance(one.get("train"), (str, list))}
    found = {path: one for path, one in every.items() if "names" in one}
    if not folder.is_version_1:  # A network's file has `nc` too, but no splits.
        found.update({path: one for path, one in split.items() if "nc" in one})
        found = found or {path: one for path, one in split.items() if "val" in one}
    if len(found) > 1:
        first, second, *_ = found
        raise DataError(f"{first} and {second} both name classes. Give --data the one to use.")
    return next(iter(found.items()), (None, {}))


def _names_files(folder: Folder) -> List[Path]:
    return [path for path in folder.others if folded(path.name) == _NAMES_FILE]


def _names(folder: Folder, path: Optional[Path], settings: Settings) -> Dict[int, str]:
    names, source, files = settings.get("names", []), path, _names_files(folder)
    if "names" not in settings and files:
        source = files[0]
        names, *others = [read_text(one).content.strip().splitlines() for one in files]
        # A tool that adds a class leaves shorter lists behind, but others give numbers two names.
        for file, other in zip(files[1:], others):
            differs = any(one.split() != two.split() for one, two in zip(names, other))
            if differs and not folder.is_version_1:
                raise DataError(f"{source} and {file}: name other classes. Make them the same.")
    elif "names" not in settings and "nc" in settings:
        if settings["nc"] not in map(str, range(1, MOST_CLASSES + 1)):
            raise DataError(f"{path}: `nc` must be a number from 1 to {MOST_CLASSES}.")
        names = [f"class_{number}" for number in range(int(settings["nc"]))]
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(key.isdecimal() for key in names):
        raise DataError(f"{source}: `names` must be a list, or have a number for each name.")
    for key, name in names.items():
        if not isinstance(name, str):
            raise DataError(f"{source}, class {key}: a name must be plain text.")
    ordered = sorted(names, key=int)
    return {int(key): clean_name(names[key], f"{source}, class {key}") for key in ordered}


def _refuse_keypoints(shapes: Sequence[Shape]) -> None:
    """Rows of a pose are equally long, and their points lie in the box that comes first."""

    def is_pose(row: np.ndarray) -> bool:
        centre, sides, rest = row[:2], row[2:4], row[4:]
        step = 3 if len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1} else 2
        points = rest.reshape(-1, step)[:, :2]
        is_inside = (np.abs([sides, *points[points.any(axis=1)]] - centre) <= sides / 2).all(axis=1)
        # Read as a corner, its size is no part of the figure. A small polygon's second corner is.
        return len(is_inside) > 1 and is_inside[1:].all() and not is_inside[0]

    rows = [shape.points.ravel() for shape in shapes]
    if len(set(map(len, rows))) == 1 and 2 * sum(map(is_pose, rows)) > len(rows):
        raise DataError(f"{shapes[0].place}: {_KEYPOINTS}")


def _shapes(text: Path, names: Dict[int, str], folder: Folder, is_pose: bool) -> Iterator[Shape]:
    for place, line in read_lines(text).items():
        try:
            values = [float(word) for word in line.split()]
        except ValueError:
            raise DataError(
                f"{place}: expected a class and coordinates, as in 0 0.25 0.5; got {line:.40}."
            ) from None
        index, coordinates = values[0], values[1:5] if is_pose else values[1:]
        if not index.is_integer() or index < 0 or (names and index not in names):
            raise DataError(f"{place}: there is no class {index:g}.")
        label = names[int(index)] if names else str(int(index))
        visibilities = set(coordinates[6::3])
        if 2 in visibilities and visibilities <= {0, 1, 2}:
            raise DataError(f"{place}: {_KEYPOINTS}")
        for value in coordinates:
            if not -SLACK <= value <= 1 + SLACK:
                raise DataError(f"{place}: coordinates go from 0 to 1, and one is {value:g}.")
        if len(coordinates) != 4:
            yield shape_of(place, label, "polygon", coordinates)
            continue
        require_boxes(place, folder.fills_boxes)
        x, y, width, height = coordinates
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        yield shape_of(place, label, "rectangle", corners)
