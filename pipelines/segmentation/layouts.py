"""Recognises how a folder is laid out."""

import os
import re
from pathlib import Path
from typing import Any, Callable, Dict, Optional, Tuple

from gradwire.errors import DataError
from gradwire.pipelines.io.image_files import Listing, list_files
from gradwire.pipelines.segmentation.annotations import coco, labelme, mvtec, voc, yolo
from gradwire.pipelines.segmentation.annotations.folder import Folder, folded, read_json
from gradwire.pipelines.segmentation.annotations.yolo_splits import folders_outside
from gradwire.pipelines.segmentation.dagm import dagm_layout
from gradwire.pipelines.segmentation.pairing import are_partly_masks, paired_layout
from gradwire.pipelines.segmentation.samples import FolderLayout

AUTO, MASKS = "auto", "masks"

_DESCRIPTIONS = {".json": (".json",), ".yaml": (".yaml", ".yml"), ".yml": (".yaml", ".yml")}


_HEAD_BYTES, _MOST_FILES = 1 << 16, 100
# By words that only this tool's JSON and CSV files have.
_TOOLS = {
    rb"_via_settings|shape_attributes": "VIA's own format",
    rb"from_name|polygonlabels|brushlabels": "Label Studio's own format",
    rb"classTitle|geometryType": "Supervisely's format",
    rb"dm_format_version|label_id": "Datumaro's format",
}


def files_of(path: Path, is_version_1: bool = False) -> Tuple[Path, Listing]:
    """The data's folder and its files. `path` may be its COCO or YOLO file, among several."""
    if not path.is_file():
        return path, list_files(path)
    rivals = _DESCRIPTIONS.get(path.suffix.casefold())
    if rivals is None:
        raise DataError(f"{path}: is a file. Give the folder that holds the images and masks.")
    path = Path(os.path.abspath(path))
    homes = [path.parent.parent if folded(path.parent.name) == "annotations" else path.parent]
    if ".yaml" in rivals and not is_version_1:
        homes += folders_outside(path)
    listings = [list_files(home) for home in dict.fromkeys(homes)]
    images, others = (list(dict.fromkeys(sum(lists, []))) for lists in zip(*listings))
    others = [one for one in others if one == path or one.suffix.casefold() not in rivals]
    return Path(os.path.commonpath(homes)), Listing(images, others)


def layout_of(path: Path) -> str:
    """The one that --data chooses by naming its file."""
    return AUTO if path.is_dir() else "coco" if path.suffix.casefold() == ".json" else "yolo"


def find_layout(folder: Folder, setting: str) -> FolderLayout:
    """Where masks lie beside other annotations, they were made from those, and are used."""
    if setting in (AUTO, MASKS):
        layout = dagm_layout(Listing(folder.images, folder.others), folder.bad)
        if layout:
            return layout
    readers: Dict[str, Callable[[], FolderLayout]] = {}
    if voc.voc_homes(folder):
        readers["voc"] = lambda: voc.voc_layout(folder)
    if mvtec.mvtec_homes(folder):
        readers["mvtec"] = lambda: mvtec.mvtec_layout(folder)
    if setting == MASKS or (setting == AUTO and not readers and _has_masks(folder)):
        return _paired(folder)
    documents, unreadable = _documents(folder)
    of_labelme = {path: one for path, one in documents.items() if labelme.is_labelme(one)}
    of_coco = {path: one for path, one in documents.items() if coco.is_coco(one)}
    if of_labelme:
        readers["labelme"] = lambda: labelme.labelme_layout(folder, of_labelme, unreadable)
    if of_coco:
        readers["coco"] = lambda: coco.coco_layout(folder, of_coco)
    if yolo.is_yolo(folder):
        readers["yolo"] = lambda: yolo.yolo_layout(folder)
    if setting != AUTO:
        readers = {name: read for name, read in readers.items() if name == setting}
    if len(readers) > 1:
        choices = " or ".join(f"--set layout={name}" for name in readers)
        raise DataError(f"{folder.root}: is annotated in several forms. Choose with {choices}.")
    # An unreadable file may be a whole split of COCO's, or the only annotation.
    if unreadable and set(readers) <= {"coco"}:
        raise DataError(next(iter(unreadable.values())))
    if readers:
        return next(iter(readers.values()))()
    if setting != AUTO:
        require_known_form(folder)
        raise DataError(f"{folder.root}: has no annotations for layout={setting}.")
    return _paired(folder)


def _has_masks(folder: Folder) -> bool:
    if not folder.with_suffix(".json", ".txt"):
        return True  # Or nothing at all, as pairing will say.
    return are_partly_masks(folder.root, labelme.without_exports(folder))


def _paired(folder: Folder) -> FolderLayout:
    if not folder.images:
        raise DataError(f"{folder.root}: has no image files.")
    try:
        return paired_layout(folder.root, folder.images, folder.missing_mask_is_clean, folder.bad)
    except DataError as error:
        require_known_form(folder)
        if not folder.with_suffix(".xml"):
            raise
        raise DataError(
            f'{error} XML is not read: in CVAT, export as "Segmentation mask" or "COCO".'
        ) from None


def _documents(folder: Folder) -> Tuple[Dict[Path, Any], Dict[Path, str]]:
    """What each JSON file holds, or what is wrong with it."""
    documents, unreadable = {}, {}
    for path in folder.with_suffix(".json"):
        try:
            documents[path] = document = read_json(path)
        except DataError as error:
            unreadable[path] = str(error)
            continue
        if labelme.is_labelme(document):  # All of its images may not fit in memory.
            document["imageData"] = bool(document.get("imageData"))
    return documents, unreadable


def require_known_form(folder: Folder) -> None:
    """For a folder that no reader can use: says why its annotations are not read."""
    for place in folder.under:
        if folded(place.name) == "ground_truth" and folded(place.parent.name) == "test_public":
            raise DataError(
                f"{folder.root}: is MVTec AD 2, which has masks only under test_public. Give "
                f"--data {place.parent} --set missing_mask=clean."
            )
    for file in folder.others:
        if folded(file.name) == "obj.names":
            raise DataError(
                f"{file}: belongs to Darknet's format, CVAT's \"YOLO 1.1\", which has only boxes. "
                'Export as "Segmentation mask" or "COCO". To train on the boxes, rename this file '
                "classes.txt, and add --set boxes=fill."
            )
    for file in folder.with_suffix(".json", ".csv")[:_MOST_FILES]:
        tool = _tool_of(file)
        if tool:
            raise DataError(f"{file}: is in {tool}, which is not read. Export it as COCO.")


def _tool_of(file: Path) -> Optional[str]:
    try:
        with file.open("rb") as opened:
            head = opened.read(_HEAD_BYTES)
    except OSError:
        return None
    return next((tool for words, tool in _TOOLS.items() if re.search(words, head)), None)
