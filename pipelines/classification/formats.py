"""Opens labelled images in any format, which is recognised from the content."""

import os
from pathlib import Path
from typing import Dict, List, Sequence

from gradwire.errors import DataError
from gradwire.files import user_path
from gradwire.pipelines.classification import arrays, cifar
from gradwire.pipelines.classification.class_folders import (
    open_class_folders,
    open_image_files,
    subfolders,
)
from gradwire.pipelines.classification.labelled import ImageSet
from gradwire.pipelines.classification.records import open_records
from gradwire.pipelines.classification.splits import DatasetIndex, NoRecordsError
from gradwire.pipelines.io import binary_files, image_files, record_files
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.conventions import NEW_JOB, Conventions
from gradwire.pipelines.segmentation.pairing import has_masks

# Where a folder has several, the first is read.
_RECOGNISERS = {
    "TFRecord": record_files.is_record_file,
    "CIFAR-10": cifar.is_cifar_batch,
    "idx": arrays.is_idx_file,
    ".npz": arrays.is_npz_file,
}
_PASSED_OVER_SUFFIXES = image_files.IMAGE_SUFFIXES | {".partial"}
_DEEPEST_FOLDER = 3


def open_images(
    path: Path, skip_bad_records: bool = False, conventions: Conventions = NEW_JOB
) -> ImageSet:
    """`path` is a file, a folder or a glob pattern. Only an index is kept in memory.

    Of data without a split of its own, a fixed share is held out.
    """
    return find_images(path, skip_bad_records, conventions).image_set(conventions)


def find_images(
    path: Path, skip_bad_records: bool = False, conventions: Conventions = NEW_JOB
) -> DatasetIndex:
    """As `open_images`, but leaves the data in the splits that it has."""
    path = user_path(path)
    if not path.is_dir():
        files = record_files.matching_files(str(path))
        by_format = _by_format(files)
        if not by_format:
            raise DataError(
                f"{files[0]}: is not a {', '.join(_RECOGNISERS)} file. For image files, give the "
                "folder that holds their class folders."
            )
        return _open_files(path, by_format, skip_bad_records)
    by_format = _by_format(_files_in([path]))
    has_images = any(map(image_files.first_image, subfolders(path)))
    # An .npz beside class folders is more likely their mean or their features than the data.
    if has_images and set(by_format) <= {".npz"}:
        if has_masks(path):
            raise DataError(
                f"{path}: holds images with masks, not a class for each image. Such data is for "
                "the U-Net, which reads it as it is."
            )
        return open_class_folders(path, conventions)
    folders = [path]
    for _ in range(_DEEPEST_FOLDER):
        if not by_format:
            folders = [inner for folder in folders for inner in subfolders(folder)]
            by_format = _by_format(_files_in(folders))
    if by_format:
        return _open_files(path, by_format, skip_bad_records)
    return open_class_folders(path, conventions)


def open_unlabelled(
    path: Path, skip_bad_records: bool = False, conventions: Conventions = NEW_JOB
) -> ImageSet:
    """As `open_images`, but also takes any folder of image files, which then have no classes."""
    path = user_path(path).absolute()
    if path.is_dir():
        with image_files.quiet_decoders():
            listing = image_files.list_files(path)
        found = set(_by_format(listing.others))
        # An .npz beside image files is more likely their features than the data.
        if listing.images and found <= {".npz"}:
            return open_image_files(path, listing.images, conventions).image_set(conventions)
        if not found:
            raise DataError(
                f"{path}: holds no images. Give a folder of image files, TFRecords, CIFAR-10 "
                "batches, MNIST's idx files or an .npz file."
            )
    return open_images(path, skip_bad_records, conventions)


def _files_in(folders: Sequence[Path]) -> List[Path]:
    entries = (entry for folder in folders for entry in image_files.visible_entries(folder))
    return [Path(entry.path) for entry in entries if not entry.is_dir()]


def _by_format(files: Sequence[Path]) -> Dict[str, List[Path]]:
    by_format: Dict[str, List[Path]] = {}
    for path in files:
        if path.suffix.lower() in _PASSED_OVER_SUFFIXES:
            continue
        # A file that cannot be read is known by its name, and reported by its format.
        is_readable = path.is_file() and os.access(path, os.R_OK)
        start = binary_files.head(path) if is_readable else b""
        for name, recognise in _RECOGNISERS.items():
            if recognise(path, start):
                by_format.setdefault(name, []).append(path)
                break
    return by_format


def _open_files(
    path: Path, by_format: Dict[str, List[Path]], skip_bad_records: bool
) -> DatasetIndex:
    name, *others = (name for name in _RECOGNISERS if name in by_format)
    files, bad = by_format[name], BadRecords(skip_bad_records)
    try:
        if name == "TFRecord":
            found = open_records(files, bad, is_whole_folder=path.is_dir())
        elif name == "CIFAR-10":
            found = cifar.open_cifar(files, bad)
        elif name == "idx":
            found = arrays.open_idx_files(files)
        else:
            found = arrays.open_npz_files(files)
    except NoRecordsError as error:
        raise DataError(f"{path}: has no images. {error}") from None
    notes = [f"{len(by_format[other])} {other} file(s) are not used" for other in others]
    return found._replace(notes=[*found.notes, *notes])
