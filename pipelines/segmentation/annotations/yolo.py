"""YOLO: a text file of polygons for each image, and a YAML file of names and splits."""

from pathlib import Path, PureWindowsPath
from typing import Any, Dict, Iterator, List, Optional, Set, Tuple

from gradwire.errors import DataError
from gradwire.lazy import import_needed
from gradwire.pipelines.segmentation.annotations.folder import Folder, folded
from gradwire.pipelines.segmentation.annotations.shapes import (
    Drawing,
    Shape,
    require_boxes,
    shape_of,
)
from gradwire.pipelines.segmentation.classes import Classes, clean_name
from gradwire.pipelines.segmentation.pairing import split_named
from gradwire.pipelines.segmentation.samples import Layout, Record
from gradwire.text import MIB, read_text

_SLACK = 0.05  # Tools let an outline run a little over the edge.
_NAMES_FILE = "classes.txt"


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
    has_names = folder.with_suffix(".yaml", ".yml") or _names_file(folder)
    return any(has_names or text.parent != image.parent for image, text in labels.items())


def yolo_layout(folder: Folder) -> Layout:
    labels, (path, settings) = label_files(folder), _settings(folder)
    names, splits = _names(folder, path, settings), _splits(folder, path, settings)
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
    used = set(labels.values())
    homes = {text.parent for text in used if "labels" in map(folded, text.parts)}
    for text in folder.with_suffix(".txt"):
        if text.parent in homes and text not in used and folded(text.name) != _NAMES_FILE:
            folder.bad.report(f"{text}: no image has the name of these labels.")
    shapes: Dict[Path, List[Shape]] = {}
    for image in splits:
        try:
            shapes[image] = list(_shapes(labels[image], names, folder)) if image in labels else []
        except DataError as error:
            folder.bad.report(str(error))
    seen = sorted(
        {one.label for each in shapes.values() for one in each}, key=lambda n: (len(n), n)
    )
    classes = Classes(names.values() if names else seen, path or folder.root)
    records = [
        Record(image, None, splits[image], None, Drawing(each, classes.number, is_relative=True))
        for image, each in shapes.items()
    ]
    named = {key: split_named(key) for key in settings if split_named(key) and settings[key]}
    notes = [
        f"`{key}` gives no labelled images of its own"
        for key in named
        if named[key] not in labelled
    ]
    return Layout("YOLO", records, notes + folder.unused(splits), classes.names)


def _settings(folder: Folder) -> Tuple[Optional[Path], Dict[str, Any]]:
    found = {}
    for path in folder.with_suffix(".yaml", ".yml"):
        yaml = import_needed("yaml", "Reading a YOLO data set", "PyYAML")
        try:
            # Its only types are text, lists and maps, so that a class may be called `no`.
            document = yaml.load(read_text(path, MIB).content, yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            place = f"{path}, line {mark.line + 1}" if mark else path
            cause = getattr(error, "problem", None) or "cannot be read"
            raise DataError(f"{place}: is not valid YAML: {cause}.") from None
        if isinstance(document, dict) and "names" in document:
            found[path] = document
    if len(found) > 1:
        first, second, *_ = found
        raise DataError(f"{first} and {second} both name classes. Give --data the one to use.")
    return next(iter(found.items()), (None, {}))


def _names_file(folder: Folder) -> Optional[Path]:
    return next((path for path in folder.others if folded(path.name) == _NAMES_FILE), None)


def _names(folder: Folder, path: Optional[Path], settings: Dict[str, Any]) -> Dict[int, str]:
    names, source = settings.get("names", []), path or _names_file(folder)
    if source and not path:
        names = read_text(source).content.strip("\n").split("\n")
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(key.isdecimal() for key in names):
        raise DataError(f"{source}: `names` must be a list, or have a number for each name.")
    for key in [key for key in names if not isinstance(names[key], str)]:
        raise DataError(f"{source}, class {key}: a name must be plain text.")
    ordered = sorted(names, key=int)
    return {int(key): clean_name(names[key], f"{source}, class {key}") for key in ordered}


def _splits(
    folder: Folder, path: Optional[Path], settings: Dict[str, Any]
) -> Dict[Path, Optional[str]]:
    listed: Dict[Path, Set[str]] = {}
    for key, value in settings.items():
        split = split_named(key)
        for entry in (value if isinstance(value, list) else [value]) if split and value else ():
            if not isinstance(entry, str):
                raise DataError(f"{path}: `{key}` must name folders or lists of images.")
            images = _images_at(folder, entry, split)
            if not images and split == "train":
                raise DataError(f"{path}: `{key}` names {entry}, which holds no image.")
            for image in images:
                listed.setdefault(image, set()).add(str(split))
    # Small sets validate on their training images, which is no split.
    return {
        image: None if "train" in each and len(each) > 1 else max(each)
        for image, each in listed.items()
    }


def _images_at(folder: Folder, entry: str, split: Optional[str]) -> List[Path]:
    """The entry's first folders may be another machine's, so its longest existing end counts.

    Of several places with that end, the highest is the data, and others are such as runs/train.
    """
    parts = [folded(part) for part in PureWindowsPath(entry).parts]
    is_list = folded(entry).endswith(".txt")
    above = {parent for image in folder.images for parent in image.parents}
    places = (
        folder.with_suffix(".txt")
        if is_list
        else [one for one in above if folder.root in one.parents]
    )
    for start in range(len(parts)):
        # `images` alone would be every split's.
        if start and parts[start:] == ["images"] and any(map(split_named, parts)):
            break
        matching = [one for one in places if folded(one).endswith("/".join(["", *parts[start:]]))]
        if matching:
            place = min(matching, key=lambda one: (len(one.parts), one))
            inside = [image for image in folder.images if place in image.parents]
            return list(_listed(folder, place, split)) if is_list else inside
    return [] if parts else folder.images


def _listed(folder: Folder, text: Path, split: Optional[str]) -> Iterator[Path]:
    for number, line in enumerate(read_text(text).content.split("\n"), 1):
        try:
            image = folder.find_image(line.strip(), text, split)
            if line.strip() and image is None:
                raise DataError(f"{line.strip()} is not under {folder.root}.")
        except DataError as error:
            folder.bad.report(f"{text}, line {number}: {error}")
        else:
            yield from [image] if image else []


def _shapes(text: Path, names: Dict[int, str], folder: Folder) -> Iterator[Shape]:
    for number, line in enumerate(read_text(text).content.split("\n"), 1):
        place = f"{text}, line {number}"
        try:
            values = [float(word) for word in line.split()]
        except ValueError:
            raise DataError(
                f"{place}: expected a class and coordinates, as in 0 0.25 0.5; got {line:.40}."
            ) from None
        if not values:
            continue
        index, coordinates = values[0], values[1:]
        if not index.is_integer() or index < 0 or (names and index not in names):
            raise DataError(f"{place}: there is no class {index:g}.")
        label = names[int(index)] if names else str(int(index))
        for value in [one for one in coordinates if not -_SLACK <= one <= 1 + _SLACK][:1]:
            raise DataError(f"{place}: coordinates go from 0 to 1, and one is {value:g}.")
        if len(coordinates) != 4:
            yield shape_of(place, label, "polygon", coordinates)
            continue
        require_boxes(place, folder.fills_boxes)
        x, y, width, height = coordinates
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        yield shape_of(place, label, "rectangle", corners)
