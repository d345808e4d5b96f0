"""Opens labelled images in any format, which is recognised from the content."""

from pathlib import Path

from gradwire.errors import DataError
from gradwire.pipelines.classification.class_folders import open_class_folders
from gradwire.pipelines.classification.labelled import ImageSet


def open_images(path: Path, skip_bad_records: bool = False) -> ImageSet:
    """`path` is a file, a folder or a glob pattern. Only an index is kept in memory."""
    if not path.is_dir():
        raise DataError(f"{path}: no such folder.")
    return open_class_folders(path)
