"""Annotations that are recognised only to say why they are not read, and what to do."""

import re
from pathlib import Path
from typing import Optional

from gradwire.errors import DataError
from gradwire.pipelines.segmentation.annotations.folder import Folder, folded

_HEAD_BYTES, _MOST_FILES = 1 << 16, 100
# By words that only this tool's JSON and CSV files have.
_TOOLS = {
    rb"_via_settings|shape_attributes": "VIA's own format",
    rb"from_name|polygonlabels|brushlabels": "Label Studio's own format",
    rb"classTitle|geometryType": "Supervisely's format",
    rb"dm_format_version|label_id": "Datumaro's format",
}


def require_known_form(folder: Folder) -> None:
    """For a folder that no reader can use."""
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
