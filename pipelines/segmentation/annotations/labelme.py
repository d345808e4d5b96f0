"""LabelMe: a JSON file of shapes for each image, which may hold the image too."""

import base64
import functools
from pathlib import Path
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Set

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.io.image_files import open_image
from gradwire.pipelines.segmentation.annotations.folder import Folder, field, folded, read_json
from gradwire.pipelines.segmentation.annotations.shapes import (
    Drawing,
    Shape,
    Size,
    later_on_top,
    shape_of,
)
from gradwire.pipelines.segmentation.classes import Classes, clean_name
from gradwire.pipelines.segmentation.pairing import is_called_clean
from gradwire.pipelines.segmentation.samples import FolderLayout, ImageFiles

_KINDS = {
    **{kind: kind for kind in ("polygon", "rectangle", "circle", "line", "point")},
    **{"linestrip": "line", "oriented_rectangle": "polygon", "mask": "bitmap"},
}


class _Annotation(NamedTuple):
    file: Path
    image: Optional[Path]
    """None if it is inside the file."""
    shapes: List[Shape]


def is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


def without_exports(folder: Folder) -> List[Path]:
    """Its images, but for the folders that `labelme_export_json` makes of an annotation."""
    exports = {path.parent for path in folder.images if path.name == "label_viz.png"}
    return [path for path in folder.images if path.parent not in exports]


def labelme_layout(
    folder: Folder, documents: Mapping[Path, Dict[str, Any]], unreadable: Mapping[Path, str]
) -> FolderLayout:
    """The image of a bad file is left out, and never taken for a clean one."""
    by_stem: Dict[str, List[Path]] = {}
    for image in folder.images:
        by_stem.setdefault(folded(image.with_suffix("")), []).append(image)
    for message in unreadable.values():
        folder.bad.report(message)
    found: Dict[Path, _Annotation] = {}
    claimed: Set[Optional[Path]] = set()
    spoilt = {folded(file.stem) for file in unreadable}
    for file, document in documents.items():
        try:
            beside = by_stem.get(folded(file.with_suffix("")), [])
            image_file = _image_of(file, document, beside, folder)
            claimed.add(image_file)
            if image_file in found:
                raise DataError(f"{file} and {found[image_file].file} both annotate {image_file}.")
            listed = enumerate(field(document, "shapes", list, str(file)))
            shapes = [_shape(f"{file}, shapes[{index}]", shape) for index, shape in listed]
            found[image_file or file] = _Annotation(file, image_file, shapes)
        except DataError as error:
            spoilt.add(folded(file.stem))
            folder.bad.report(str(error))
    labels = {shape.label for one in found.values() for shape in one.shapes}
    classes, records = Classes(sorted(labels), folder.root), []
    for path, (file, image_file, shapes) in found.items():
        stated = str(file), documents[file].get("imageHeight"), documents[file].get("imageWidth")
        embedded = None if image_file else functools.partial(_embedded_image, file)
        paint = Drawing(shapes, later_on_top, classes.number, stated=stated)
        records.append(
            ImageFiles(path, None, folder.split_of(path), paint=paint, embedded=embedded)
        )
    # An annotated image's namesake in a folder without annotations is an overlay or a copy.
    homes, stems = {path.parent for path in found}, {folded(path.stem) for path in found}
    bare = [
        image
        for image in without_exports(folder)
        if image not in claimed and folded(image.stem) not in spoilt
        if image.parent in homes
        or folded(image.stem) not in stems
        or is_called_clean(image.parent.name)
    ]
    records += folder.without_annotation(bare, "LabelMe file")
    return FolderLayout(
        "LabelMe", records, folder.unused(one.image for one in records), classes.names
    )


def _image_of(
    file: Path, document: Dict[str, Any], beside: List[Path], folder: Folder
) -> Optional[Path]:
    """Files that were renamed in pairs still hold the old name, which may now be another's."""
    name = field(document, "imagePath", (str, type(None)), str(file)) or ""
    named = folder.find_image(str(file), name, file, folder.split_of(file))
    if named and beside and named not in beside:
        raise DataError(f"{file}: lies beside {beside[0].name}, but its imagePath names {named}.")
    if not (named or len(beside) == 1 or document.get("imageData")):
        raise DataError(f"{file}: its image {name!r} is not under {folder.root}, nor inside it.")
    return named or (beside[0] if len(beside) == 1 else None)


def _shape(place: str, shape: Any) -> Shape:
    label = clean_name(field(shape, "label", str, place), place)
    kind = field(shape, "shape_type", (str, type(None)), place) or "polygon"
    if kind not in _KINDS:
        raise DataError(f"{place}: shape_type {kind!r:.60} is none of {', '.join(_KINDS)}.")
    checked = shape_of(place, label, _KINDS[kind], field(shape, "points", list, place))
    if kind != "mask":
        return checked
    content = _decoded(field(shape, "mask", str, place), place)
    return checked._replace(bitmap=functools.partial(_bitmap, place, content))


def _bitmap(place: str, content: bytes, size: Size) -> np.ndarray:
    return np.asarray(open_image(place, content).convert("L")) > 0


def _embedded_image(file: Path) -> bytes:
    return _decoded(field(read_json(file), "imageData", str, str(file)), f"{file}, imageData")


def _decoded(text: str, place: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise DataError(f"{place}: is not base64: {error}.") from None
