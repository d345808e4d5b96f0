"""Tells images with masks from images in class folders, by a look at some of the files."""

import os
from pathlib import Path
from typing import List

from gradwire.pipelines.io import image_files
from gradwire.pipelines.segmentation.pairing import without_masks

_MOST_FOLDERS, _FILES_PER_FOLDER = 64, 64
_LEAST_MASK_SHARE = 0.1


def has_masks(root: Path) -> bool:
    images: List[Path] = []
    waiting = [root]
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            break
        folder = waiting.pop()
        entries = image_files.visible_entries(folder)
        names = [entry.name for entry in entries if not entry.is_dir()]
        # DAGM has too few masks for a sample to show them.
        if folder.name.lower() == "label" and any("_label." in name.lower() for name in names):
            return True
        images += [folder / name for name in names if _is_image_name(name)][:_FILES_PER_FOLDER]
        waiting += [Path(entry.path) for entry in reversed(entries) if entry.is_dir()]
    with image_files.quiet_decoders():
        masks = len(images) - len(without_masks(root, images))
    return masks > _LEAST_MASK_SHARE * len(images)


def _is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in image_files.IMAGE_SUFFIXES
