"""Image files, in a folder for each class or without labels, and perhaps in folders by split."""

import array
import collections
import hashlib
import os
from pathlib import Path
from typing import Dict, Iterable, List, Sequence, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.classification import splits
from gradwire.pipelines.classification.labelled import IndexedImages, StoredExample
from gradwire.pipelines.io import binary_files, image_files
from gradwire.pipelines.io.conventions import Conventions
from gradwire.pipelines.segmentation.holdout import original_of
from gradwire.pipelines.segmentation.pairing import split_named

MAX_FILE_BYTES = 1 << 30


class FileImages(IndexedImages):
    """Keeps the names in one block of bytes: a million `Path`s would take half a gigabyte."""

    def __init__(self, root: Path) -> None:
        self._root = os.path.join(root, "")
        self._names = bytearray()
        self._starts = array.array("q", [0])
        self.labels = array.array("i")
        self.digest = hashlib.sha256()
        self._version = hashlib.sha256()

    def add(self, path: Path, label: int) -> None:
        name = os.fsencode(str(path)[len(self._root) :])
        self._names += name
        self._starts.append(len(self._names))
        self.labels.append(label)
        try:
            status = path.stat()
            size, changed_at = status.st_size, status.st_ctime_ns
        except OSError:
            size = changed_at = 0  # `read` names the cause.
        self._version.update(b"%s\0%d\0%d\0" % (name, size, changed_at))
        self.digest.update(b"%s\0%d\0%d\0" % (name, label, size))

    def name(self, index: int) -> bytes:
        return bytes(self._names[self._starts[index] : self._starts[index + 1]])

    def read(self, index: int) -> StoredExample:
        path = self._root + os.fsdecode(self.name(index))
        with binary_files.reading(path), open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise DataError(f"{path}: is larger than 1 GiB, the limit for one image.")
            return StoredExample(file.read(), self.labels[index], path)

    def content_digest(self) -> bytes:
        """Reading a million files is slow, so the result is kept until one of them is touched."""
        compute = super().content_digest
        kept = binary_files.unpacked(
            Path(self._root), self._version.hexdigest(), lambda: [compute()]
        )
        return kept.read_bytes()


def open_class_folders(root: Path, conventions: Conventions) -> splits.DatasetIndex:
    """Classes are numbered in the order of their names. No image is decoded."""
    root = root.absolute()
    folders = subfolders(root)
    # An archive is often unpacked into a folder of its own.
    while len(folders) == 1 and subfolders(folders[0]) and not split_named(folders[0].name):
        root, folders = folders[0], subfolders(folders[0])
    by_split = _split_folders(folders) or {"train": [root]}
    notes = []
    classes = {
        split: [folder for parent in parents for folder in subfolders(parent)]
        for split, parents in by_split.items()
    }
    names = _class_names(classes)
    indexed = {split: _index(root, members, names) for split, members in classes.items()}
    found = {split: images for split, images in indexed.items() if len(images)}
    if not found:
        raise DataError(
            f"{root}: holds no labelled images. Give class folders (train/cat/1.jpg or "
            "cat/1.jpg), TFRecords, CIFAR-10 batches, MNIST's idx files or an .npz file."
        )
    parents = {root, *(parent for parents in by_split.values() for parent in parents)}
    loose = sum(len(image_files.image_names(image_files.visible_entries(one))) for one in parents)
    if loose:
        notes.append(f"{loose:,} image(s) outside the class folders are not used")
    others = [folder.name for folder in folders if folder not in parents and len(parents) > 1]
    if others:
        notes.append(f"folder(s) beside the splits are not used: {', '.join(others)}")
    return _found("class folders", found, list(names), conventions)._replace(notes=notes)


def open_image_files(
    root: Path, files: Sequence[Path], conventions: Conventions
) -> splits.DatasetIndex:
    """Without labels. Folders such as `train` and `test` give the split."""
    found: Dict[str, FileImages] = collections.defaultdict(lambda: FileImages(root))
    for file in files:
        named = filter(None, map(split_named, file.relative_to(root).parts[:-1]))
        found[next(named, "train")].add(file, 0)
    return _found("image files", dict(found), (), conventions)


def _found(
    kind: str, found: Dict[str, FileImages], class_names: Sequence[str], conventions: Conventions
) -> splits.DatasetIndex:
    digest = b"".join(found[split].digest.digest() for split in sorted(found))
    held = None
    if len(found) == 1:
        (images,) = found.values()
        names = map(images.name, range(len(images)))
        if class_names:  # Within a class, an image is ranked without its folders.
            names = map(os.path.basename, names)
        held = _held_by_name(images.labels, names, conventions)
    return splits.DatasetIndex(kind, found, class_names, digest, held)


def subfolders(folder: Path) -> List[Path]:
    return [Path(entry.path) for entry in image_files.visible_entries(folder) if entry.is_dir()]


def _split_folders(folders: Sequence[Path]) -> Dict[str, List[Path]]:
    """The folders of each split. One that holds images only, such as `train`, may be a class."""
    by_split: Dict[str, List[Path]] = {}
    for folder in folders:
        split = split_named(folder.name)
        if split:
            by_split.setdefault(split, []).append(folder)
    has_classes = any(subfolders(folder) for named in by_split.values() for folder in named)
    only_splits = sum(map(len, by_split.values())) == len(folders)
    return by_split if has_classes or only_splits else {}


def _class_names(classes: Dict[str, List[Path]]) -> Dict[str, int]:
    names = {
        folder.name
        for folders in classes.values()
        for folder in folders
        if image_files.first_image(folder)
    }
    trained = {folder.name for folder in classes.get("train", [])}
    for folder in classes.get("val") or classes.get("test") or []:
        if trained and folder.name in names - trained:
            raise DataError(
                f"{folder}: the training images have no class {folder.name!r}. Held-out images "
                "must be in folders named as the training classes are."
            )
    return {name: label for label, name in enumerate(sorted(names & trained or names))}


def _index(root: Path, folders: Sequence[Path], labels: Dict[str, int]) -> FileImages:
    images = FileImages(root)
    for folder in folders:
        if folder.name in labels:
            for path in image_files.list_files(folder).images:
                images.add(path, labels[folder.name])
    return images


def _held_by_name(
    labels: Sequence[int], names: Iterable[bytes], conventions: Conventions
) -> np.ndarray:
    """The marks of the share to hold out. Versions of one photograph follow the first of them."""
    firsts: Dict[Tuple[int, str], int] = {}
    leaders, ranks = np.arange(len(labels)), np.empty(len(labels), np.uint64)
    for index, name in enumerate(names):
        ranks[index], original = splits.stable_rank(name), original_of(os.fsdecode(name))
        if original and not conventions.is_version_1:
            leaders[index] = firsts.setdefault((labels[index], original), index)
    subjects, of_image = np.unique(leaders, return_inverse=True)
    return splits.hold_out(np.array(labels)[subjects], ranks[subjects])[of_image]
