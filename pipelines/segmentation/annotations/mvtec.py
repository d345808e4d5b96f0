"""MVTec AD: clean images in `good` folders, and masks under `ground_truth` for each kind."""

import functools
from pathlib import Path
from typing import Dict, List, Set

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.segmentation.annotations.folder import Folder, folded
from gradwire.pipelines.segmentation.annotations.shapes import Size
from gradwire.pipelines.segmentation.classes import Classes, clean_name
from gradwire.pipelines.segmentation.mask_rules import MaskRule
from gradwire.pipelines.segmentation.samples import DEFECT_LEVEL, FolderLayout, ImageFiles

_TRUTH, _CLEAN = "ground_truth", "good"
_PHOTOGRAPHS = ("train", "test", "validation")


def mvtec_homes(folder: Folder) -> Set[Path]:
    """Those of its categories, which have `test/<kind>` and `ground_truth/<kind>`."""
    kinds = {image.parent for image in folder.images}
    present = set(map(folded, kinds))
    return {
        kind.parent.parent
        for kind in kinds
        if folded(kind.parent.name) == _TRUTH and folder.root in kind.parent.parents
        if folded(kind.parent.parent / "test" / kind.name) in present
    }


def is_mvtec_mask(path: Path) -> bool:
    return folded(path.parent.parent.name) == _TRUTH


def mvtec_layout(folder: Folder) -> FolderLayout:
    """Its splits are dropped, since they leave no defect to train on."""
    homes, photographs = mvtec_homes(folder), []
    masks: Dict[str, Path] = {}
    for path in folder.images:
        part = path.parent.parent
        if part.parent in homes and folded(part.name) == _TRUTH:
            masks[folded(path.with_suffix(""))] = path
        elif part.parent in homes and folded(part.name) in _PHOTOGRAPHS:
            photographs.append(path)
    kinds = {path.parent.name for path in photographs if folded(path.parent.name) != _CLEAN}
    names = {kind: clean_name(kind, str(folder.root)) for kind in sorted(kinds)}
    classes, used = Classes(names.values(), folder.root), [*photographs, *masks.values()]
    records: List[ImageFiles] = []
    for image in photographs:
        if image.parent.name not in kinds:
            records.append(ImageFiles(image, None, None))
            continue
        plain = image.parents[2] / _TRUTH / image.parent.name / image.stem
        mask = masks.pop(folded(f"{plain}_mask"), None) or masks.pop(folded(plain), None)
        if mask is None:
            folder.bad.report(f"{image}: is not among the good ones, but has no {plain}_mask.png.")
            continue
        paint = functools.partial(_painted, mask, classes.number(names[image.parent.name]))
        records.append(ImageFiles(image, mask, None, paint=paint))
    for mask in masks.values():
        folder.bad.report(f"{mask}: no image under test has its name.")
    notes = ["its own split has no defect to train on", *folder.unused(used)]
    return FolderLayout("MVTec AD", records, notes, classes.names)


def _painted(mask: Path, number: int, size: Size) -> np.ndarray:
    defect = MaskRule("levels").read(mask) >= DEFECT_LEVEL
    if not defect.any():
        raise DataError(f"{mask}: is empty, but its image is not among the good ones.")
    return defect * np.uint8(number)
