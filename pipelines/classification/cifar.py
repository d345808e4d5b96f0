"""CIFAR-10's batches. A record of the binary edition is a label byte and three colour planes."""

import array
import collections
import functools
import hashlib
import re
from pathlib import Path
from typing import Dict, List, Sequence, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.classification import splits
from gradwire.pipelines.classification.labelled import IndexedImages, StoredExample
from gradwire.pipelines.classification.pickles import load_plain_data
from gradwire.pipelines.io import binary_files
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.class_names import read_class_names

SIDE, CLASSES = 32, 10

_PIXEL_BYTES = 3 * SIDE * SIDE
_RECORD_BYTES = 1 + _PIXEL_BYTES
_RECORDS_PER_PART = 256
_BATCH_NAME = re.compile(r"(data|test)_batch(_[0-9]+)?(\.bin)?", re.IGNORECASE)
_PICKLE_STARTS = (b"\x80", b"(", b"}")


class CifarImages(IndexedImages):
    shape = (SIDE, SIDE, 3)

    def __init__(self) -> None:
        self._files: List[Tuple[Path, str]] = []
        self._file_numbers, self._numbers = array.array("I"), array.array("I")
        self.labels = array.array("i")

    def add_batch(self, path: Path, bad: BadRecords) -> None:
        try:
            binary = _binary_edition(path)
        except DataError as error:
            bad.report(str(error))
            return
        count, rest = divmod(binary.stat().st_size, _RECORD_BYTES)
        records = binary_files.FileArray(binary, 0, np.uint8, (count, _RECORD_BYTES), str(path))
        self._files.append((path, str(binary.absolute())))
        for start in range(0, count, _RECORDS_PER_PART):
            labels = records[start : start + _RECORDS_PER_PART][:, 0].tolist()
            for number, label in enumerate(labels, start):
                if label >= CLASSES:
                    bad.report(f"{path}, record {number}: the label {label} is not from 0 to 9.")
                    continue
                self._file_numbers.append(len(self._files) - 1)
                self._numbers.append(number)
                self.labels.append(label)
        if rest or not count:
            bad.report(f"{path}, record {count}: the file is cut short.")

    def read(self, index: int) -> StoredExample:
        (path, binary), number = self._files[self._file_numbers[index]], self._numbers[index]
        place = f"{path}, record {number}"
        content = binary_files.read_at(binary, number * _RECORD_BYTES + 1, _PIXEL_BYTES, place)
        planes = np.frombuffer(content, np.uint8).reshape(3, SIDE, SIDE)
        return StoredExample(planes.transpose(1, 2, 0), self.labels[index], place)

    def content_digest(self) -> bytes:
        digest = hashlib.sha256()
        for path, binary in self._files:
            with binary_files.reading(path), open(binary, "rb") as file:
                for block in iter(functools.partial(file.read, binary_files.BLOCK_BYTES), b""):
                    digest.update(block)
        return digest.digest()


def is_cifar_batch(path: Path, start: bytes) -> bool:
    """The binary edition has no mark of its own, so the name counts too."""
    if _BATCH_NAME.fullmatch(path.name):
        return True
    if path.suffix.lower() != ".bin" or not start:
        return False
    return path.stat().st_size % _RECORD_BYTES == 0 and max(start[::_RECORD_BYTES]) < CLASSES


def open_cifar(files: Sequence[Path], bad: BadRecords) -> splits.DatasetIndex:
    # The two editions hold the same images, and are often downloaded side by side.
    binary = [path for path in files if path.suffix.lower() == ".bin"]
    used = binary or files
    found: Dict[str, CifarImages] = collections.defaultdict(CifarImages)
    for path in used:
        found[splits.split_of_file(path)].add_batch(path, bad)
    notes = ["the Python edition is not used"] if len(used) < len(files) else []
    names = _class_names(used[0].parent, notes)
    result = splits.found_by_labels("CIFAR-10", found, CLASSES, names, bad.messages)
    return result._replace(notes=notes)


def _binary_edition(path: Path) -> Path:
    if path.suffix.lower() == ".bin" or not binary_files.head(path).startswith(_PICKLE_STARTS):
        return path
    return binary_files.unpacked(path, "", functools.partial(_as_records, path))


def _as_records(path: Path) -> List[bytes]:
    batch = load_plain_data(path)
    pixels, labels = np.asarray(batch.get("data")), np.asarray(batch.get("labels"))
    if pixels.dtype != np.uint8 or pixels.shape[1:] != (_PIXEL_BYTES,):
        raise DataError(f"{path}: its `data` is not uint8 of shape [N, {_PIXEL_BYTES}].")
    if labels.dtype.kind not in "iu" or labels.shape != pixels.shape[:1]:
        raise DataError(f"{path}: its `labels` are not {len(pixels):,} whole numbers.")
    if (labels.astype(np.uint8) != labels).any():
        raise DataError(f"{path}: has labels from {labels.min()} to {labels.max()}, not 0 to 9.")
    return [np.column_stack([labels.astype(np.uint8), pixels]).tobytes()]


def _class_names(folder: Path, notes: List[str]) -> Dict[int, str]:
    path = folder / "batches.meta.txt"
    names = read_class_names(path, notes)
    if not names and (folder / "batches.meta").is_file():
        path = folder / "batches.meta"
        stored = load_plain_data(path).get("label_names")
        names = dict(enumerate(map(str, stored))) if isinstance(stored, list) else {}
    if len(names) > CLASSES:
        raise DataError(f"{path}: has {len(names)} names, but CIFAR-10 has {CLASSES} classes.")
    return names
