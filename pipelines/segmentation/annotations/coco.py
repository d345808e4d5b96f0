"""COCO: JSON files that list images, categories, and polygons or run lengths."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence, Set

import numpy as np

from gradwire.errors import DataError
from gradwire.lazy import import_needed
from gradwire.pipelines.segmentation.annotations.folder import Folder, field
from gradwire.pipelines.segmentation.annotations.shapes import (
    Drawing,
    Numbering,
    Shape,
    Size,
    later_on_top,
    require_boxes,
    shape_of,
)
from gradwire.pipelines.segmentation.classes import Classes, clean_name
from gradwire.pipelines.segmentation.pairing import split_named
from gradwire.pipelines.segmentation.samples import FolderLayout, ImageFiles

_Document = Dict[str, Any]
# Digits of five bits, lowest first, from the character 0 on. 32 more says that one follows.
_PACKED_NUMBER = re.compile(r"[P-o]{0,6}[0-O]")
_LONGEST_OUTLINE = 2_000_000  # pycocotools takes about 80 bytes for each of its pixels.


def is_coco(document: Any) -> bool:
    """Not its captions, which have no categories."""
    return isinstance(document, dict) and {"images", "annotations", "categories"} <= set(document)


def coco_layout(folder: Folder, documents: Mapping[Path, _Document]) -> FolderLayout:
    # The published set repeats its people in files of their own.
    files = [file for file in documents if "keypoints" not in file.name] or list(documents)
    categories = {file: _categories(file, documents[file]) for file in files}
    classes = Classes((name for each in categories.values() for name in each.values()), files[0])
    records: Dict[Path, ImageFiles] = {}
    listed_in: Dict[Path, Path] = {}
    for file in files:
        for record in _records(folder, file, documents[file], categories[file], classes):
            if record.image in listed_in:
                raise DataError(
                    f"{record.image}: is listed in {listed_in[record.image]} and again in {file}. "
                    "List it once, or give --data the one file to use."
                )
            records[record.image], listed_in[record.image] = record, file
    return FolderLayout("COCO", list(records.values()), folder.unused(records), classes.names)


def _id(owner: Any, name: str, place: str) -> str:
    """A table that the file has passed through may have made 7.0 or "7" of 7."""
    value = field(owner, name, (int, float, str), place)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _categories(file: Path, document: _Document) -> Dict[str, str]:
    names: Dict[str, str] = {}
    for index, category in enumerate(field(document, "categories", list, str(file))):
        place = f"{file}, categories[{index}]"
        key = _id(category, "id", place)
        name = clean_name(field(category, "name", str, place), place)
        if names.setdefault(key, name) != name:
            raise DataError(f"{place}: {names[key]} has the id {key} too.")
    # Roboflow lists the project as a category that is the others' parent.
    parents = [
        category.get("supercategory")
        for category in document["categories"]
        if category.get("supercategory") != category["name"]
    ]
    listed = field(document, "annotations", list, str(file))
    used = {
        str(one.get("category_id")).partition(".")[0] for one in listed if isinstance(one, dict)
    }
    return {key: name for key, name in names.items() if key in used or name not in parents}


def _records(
    folder: Folder, file: Path, document: _Document, names: Dict[str, str], classes: Classes
) -> Iterator[ImageFiles]:
    images: Dict[str, int] = {}
    for index, image in enumerate(field(document, "images", list, str(file))):
        key = _id(image, "id", f"{file}, images[{index}]")
        first = document["images"][images.setdefault(key, index)]
        if first.get("file_name") != image.get("file_name"):
            raise DataError(f"{file}, images[{index}]: images[{images[key]}] has the id {key} too.")
    shapes: Dict[str, List[Shape]] = {key: [] for key in images}
    spoilt: Set[str] = set()
    for index, annotation in enumerate(field(document, "annotations", list, str(file))):
        place, key = f"{file}, annotations[{index}]", ""
        try:
            key = _id(annotation, "image_id", place)
            category = _id(annotation, "category_id", place)
            if key not in images or category not in names:
                lacking = f"image {key}" if key not in images else f"category {category}"
                raise DataError(f"{place}: the file has no {lacking}.")
            shapes[key] += _shapes(place, names[category], annotation, folder)
        except DataError as error:
            spoilt.add(key)
            folder.bad.report(str(error))
    # Label Studio lists an image once for each time that it was annotated.
    keys_of: Dict[Path, List[str]] = {}
    split = _split_of(file, folder)
    for key, index in images.items():
        place, image = f"{file}, images[{index}]", document["images"][index]
        with folder.bad.reporting():
            path = _image_file(folder, place, field(image, "file_name", str, place), file, split)
            keys_of.setdefault(path, []).append(key)
    paint = later_on_top if folder.is_version_1 else _rasterised
    for path, keys in keys_of.items():
        if spoilt.isdisjoint(keys):
            image = document["images"][images[keys[0]]]
            stated = f"{file}, images[{images[keys[0]]}]", image.get("height"), image.get("width")
            own = [shape for key in keys for shape in shapes[key]]
            drawing = Drawing(own, paint, classes.number, stated=stated)
            yield ImageFiles(path, None, split or folder.split_of(path), paint=drawing)


def _image_file(folder: Folder, place: str, name: str, file: Path, split: Optional[str]) -> Path:
    # CVAT keeps the images of instances_<subset>.json in images/<subset>.
    subset = Path("images", file.stem.partition("_")[2])
    is_of_subset = file.parent.parent / subset in folder.under and subset.name != "images"
    path = folder.find_image(
        place, str(".." / subset / name) if is_of_subset else name, file, split
    )
    if path is None:
        raise DataError(f"{place}: {name} is not under {folder.root}.")
    return path


def _split_of(file: Path, folder: Folder) -> Optional[str]:
    named = set(filter(None, map(split_named, re.split(r"[-_. ]+", file.stem))))
    return named.pop() if len(named) == 1 else folder.split_of(file)


def _shapes(place: str, label: str, annotation: _Document, folder: Folder) -> List[Shape]:
    outlines = field(annotation, "segmentation", (list, dict, type(None)), place)
    if isinstance(outlines, dict):
        size = field(outlines, "size", list, place)
        counts = field(outlines, "counts", (list, str), place)
        corner = shape_of(place, label, "bitmap", [0, 0])
        return [corner._replace(bitmap=functools.partial(_from_runs, place, size, counts))]
    if outlines and outlines != [[]]:
        polygons = outlines if isinstance(outlines[0], list) else [outlines]
        if not folder.is_version_1:  # Tracing a mask leaves pieces of one or two points.
            whole = [one for one in polygons if not isinstance(one, list) or np.size(one) > 4]
            polygons = whole or polygons
        return [shape_of(place, label, "polygon", polygon) for polygon in polygons]
    box = shape_of(place, label, "rectangle", field(annotation, "bbox", list, place))
    require_boxes(place, folder.fills_boxes)
    if folder.is_version_1:
        return [box._replace(points=box.points[:2].cumsum(axis=0))]
    return [shape_of(place, label, "polygon", _corners(box, annotation.get("attributes")).tolist())]


def _corners(box: Shape, attributes: Any) -> np.ndarray:
    """CVAT turns a box clockwise about its centre, by its `rotation` in degrees."""
    if len(box.points) != 2:
        raise DataError(f'{box.place}: "bbox" must be x, y, width and height.')
    (corner, sides), turn = box.points, 0.0
    if isinstance(attributes, dict) and attributes.get("rotation"):
        turn = np.radians(field(attributes, "rotation", (int, float), box.place))
    offsets = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * sides
    if turn:
        rotation = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        offsets = (offsets - sides / 2) @ rotation + sides / 2
    return corner + offsets


def _rasterised(shapes: Sequence[Shape], size: Size, number_of: Numbering) -> np.ndarray:
    """By pycocotools, which defines COCO's masks. Smaller objects lie on top."""
    masks = import_needed("pycocotools.mask", "Reading a COCO data set")

    def encoded(piece: Shape) -> Any:
        if piece.bitmap:
            return masks.encode(piece.bitmap(size).view(np.uint8))
        if np.abs(np.diff(piece.points, axis=0)).sum() > _LONGEST_OUTLINE:
            raise DataError(f"{piece.place}: its outline is over {_LONGEST_OUTLINE:,} pixels long.")
        return masks.frPyObjects([piece.points.ravel().tolist()], *size)[0]

    objects = [
        (label, masks.merge([*map(encoded, pieces)]))
        for (_, label), pieces in itertools.groupby(shapes, lambda one: (one.place, one.label))
    ]
    objects.sort(key=lambda one: masks.area(one[1]), reverse=True)
    canvas = np.zeros(size, np.uint8, order="F")
    for label, alike in itertools.groupby(objects, lambda one: one[0]):
        covered = masks.decode(masks.merge([runs for _, runs in alike]))
        np.copyto(canvas, number_of(label), where=covered.view(bool))
    return np.ascontiguousarray(canvas)


def _from_runs(place: str, stated: List[Any], counts: Any, size: Size) -> np.ndarray:
    """Runs of background and of the object in turn, down each column.

    pycocotools does not check them, and gives stray memory for runs that end early.
    """
    if stated != list(size):
        raise DataError(f"{place}: its size is {stated!r:.40}, but its image's is {list(size)}.")
    runs = _unpacked(place, counts) if isinstance(counts, str) else counts
    if not all(isinstance(run, int) and run >= 0 for run in runs) or sum(runs) != np.prod(size):
        raise DataError(f"{place}: its run lengths do not add up to the image's pixels.")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size, order="F")


def _unpacked(place: str, text: str) -> List[int]:
    """In two's complement. From the fourth on, each is added to the run before the last."""
    numbers = _PACKED_NUMBER.findall(text)
    if sum(map(len, numbers)) != len(text):
        raise DataError(f'{place}: "counts" is not a string of packed run lengths.')
    runs: List[int] = []
    for digits in numbers:
        value = sum((ord(digit) - ord("0")) % 32 * 32**at for at, digit in enumerate(digits))
        span = 32 ** len(digits)
        runs.append((value + span // 2) % span - span // 2 + (runs[-2] if len(runs) > 2 else 0))
    return runs
