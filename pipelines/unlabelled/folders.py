"""Opens any folder of image files, and every format of labelled images, for the images alone."""

from pathlib import Path
from typing import Dict, Sequence

from gradwire.errors import DataError
from gradwire.files import user_path
from gradwire.pipelines.classification import formats, splits
from gradwire.pipelines.classification.class_folders import FileImages, held_by_name
from gradwire.pipelines.classification.labelled import ImageSet
from gradwire.pipelines.io import image_files
from gradwire.pipelines.io.conventions import NEW_JOB, Conventions
from gradwire.pipelines.segmentation.pairing import split_named


def open_unlabelled(
    path: Path, skip_bad_records: bool = False, conventions: Conventions = NEW_JOB
) -> ImageSet:
    """Folders such as `train` and `test` give the split. Without them a fixed share is held out."""
    path = user_path(path).absolute()
    if path.is_dir():
        with image_files.quiet_decoders():
            listing = image_files.list_files(path)
        found = formats.formats_among(listing.others)
        # An .npz beside image files is more likely their features than the data.
        if listing.images and found <= {".npz"}:
            return _index(path, listing.images, conventions).image_set(conventions)
        if not found:
            raise DataError(
                f"{path}: holds no images. Give a folder of image files, TFRecords, CIFAR-10 "
                "batches, MNIST's idx files or an .npz file."
            )
    return formats.open_images(path, skip_bad_records, conventions)


def _index(root: Path, files: Sequence[Path], conventions: Conventions) -> splits.DatasetIndex:
    by_split: Dict[str, FileImages] = {}
    for file in files:
        named = filter(None, map(split_named, file.relative_to(root).parts[:-1]))
        split = next(named, "train")
        if split not in by_split:
            by_split[split] = FileImages(root)
        by_split[split].add(file, 0)
    held = None
    if len(by_split) == 1:
        (images,) = by_split.values()
        held = held_by_name(images.labels, map(images.name, range(len(images))), conventions)
    digest = b"".join(by_split[split].digest.digest() for split in sorted(by_split))
    return splits.DatasetIndex("image files", by_split, (), digest, held)
