"""CIFAR-10's batches. A record of the binary edition is a label byte and three colour planes."""

import array
import collections
import functools
import hashlib
import itertools
import re
from pathlib import Path
from typing import Dict, List, Sequence

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.classification import splits
from gradwire.pipelines.classification.labelled import IndexedImages, StoredExample
from gradwire.pipelines.classification.pickles import load_plain_data
from gradwire.pipelines.io import binary_files
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.class_names import read_class_names
from gradwire.pipelines.io.record_files import RecordIndex, ScannedRecord

SIDE, CLASSES = 32, 10

_PIXEL_BYTES = 3 * SIDE * SIDE
_RECORD_BYTES = 1 + _PIXEL_BYTES
_BATCH_NAME = re.compile(r"(data|test)_batch(_[0-9]+)?(\.bin)?", re.IGNORECASE)
_PICKLE_STARTS = (b"\x80", b"(", b"}")


class CifarImages(IndexedImages):
    shape = (SIDE, SIDE, 3)

    def __init__(self) -> None:
        self._index, self._digest = RecordIndex(), hashlib.sha256()
        self.labels = array.array("i")

    def add_batch(self, path: Path, bad: BadRecords) -> None:
        try:
            binary = str(_binary_edition(path).absolute())
        except DataError as error:
            bad.report(str(error))
            return
        with binary_files.reading(path), open(binary, "rb") as file:
            for number in itertools.count():
                content = file.read(_RECORD_BYTES)
                self._digest.update(content)
                if len(content) < _RECORD_BYTES:
                    break
                record = ScannedRecord(content, path, number, binary, number * _RECORD_BYTES)
                if content[0] < CLASSES:
                    self._index.add(record, content)
                    self.labels.append(content[0])
                else:
                    bad.report(f"{record.place}: the label {content[0]} is not from 0 to 9.")
        if content or number == 0:
            bad.report(f"{path}, record {number}: the file is cut short.")

    def read(self, index: int) -> StoredExample:
        content, place = self._index.read(index)
        planes = np.frombuffer(content, np.uint8, offset=1).reshape(3, SIDE, SIDE)
        return StoredExample(planes.transpose(1, 2, 0), self.labels[index], place)

    def content_digest(self) -> bytes:
        return self._digest.digest()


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
