"""TFRecord files: finding them, checking every record, and reading any one again.

A record is its length (8 bytes), a checksum of that (4), its content, and a checksum of that (4).
Records are counted from 0.
"""

import array
import glob
import mmap
import os
import re
import struct
import zlib
from pathlib import Path
from typing import Any, Iterator, List, NamedTuple, Optional, Tuple

import tensorflow.compat.v1 as tf
from google.protobuf.message import DecodeError  # type: ignore[import, unused-ignore]

from gradwire import compat
from gradwire.errors import DataError
from gradwire.files import paths_matching
from gradwire.pipelines.io import binary_files
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.image_files import natural_order

MAX_RECORD_BYTES = 1 << 30
SHARD_NAME = re.compile(r"(.*?)([0-9]+)-of-([0-9]+)((?:\.(?:tf)?records?|\.tfrec)?(?:\.gz|\.z+)?)")

_RECORD_SUFFIX = re.compile(r"\.(tfrec|(tf)?records?)(\.gz|\.z+|\.zlib)?$", re.IGNORECASE)
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_POSSIBLE_HEADER = re.compile(rb"(?=(?!\0{4}).{4}\0{4}(?!\0{4}).{4})", re.DOTALL)
_CASTAGNOLI, _CHECKSUM_MASK = 0x82F63B78, 0xA282EAD8


class ScannedRecord(NamedTuple):
    """A record whose checksums are right."""

    content: bytes
    path: Path
    number: int

    plain_path: str
    """`path`, or its unpacked copy."""

    offset: int

    @property
    def place(self) -> str:
        return f"{self.path}, record {self.number}"


class RecordIndex:
    """Where a part of each record lies, at 24 bytes a record. Any thread may read."""

    def __init__(self) -> None:
        self._files: List[Tuple[Path, str]] = []
        self._offsets = array.array("q")
        self._file_numbers, self._numbers, self._sizes = (array.array("I") for _ in range(3))
        self.checksums = array.array("I")

    def add(self, record: ScannedRecord, part: bytes) -> None:
        if not self._files or self._files[-1][1] != record.plain_path:
            self._files.append((record.path, record.plain_path))
        self._file_numbers.append(len(self._files) - 1)
        self._numbers.append(record.number)
        self._offsets.append(record.offset + record.content.index(part))
        self._sizes.append(len(part))
        self.checksums.append(zlib.crc32(part))

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, index: int) -> Tuple[bytes, str]:
        """The part, and its place for messages."""
        path, plain_path = self._files[self._file_numbers[index]]
        place = f"{path}, record {self._numbers[index]}"
        part = binary_files.read_at(plain_path, self._offsets[index], self._sizes[index], place)
        if zlib.crc32(part) != self.checksums[index]:
            raise DataError(f"{place}: is damaged, or has changed since the file was opened.")
        return part, place


def matching_files(pattern: str) -> List[Path]:
    """The file of this name, or else those that match it as a glob pattern."""
    files = sorted(filter(os.path.isfile, paths_matching(Path(pattern))), key=natural_order)
    if not files:
        is_pattern = glob.escape(pattern) != pattern
        cause = "no file matches this pattern" if is_pattern else "no such file or folder"
        raise DataError(f"{pattern}: {cause}.")
    return files


def is_record_file(path: Path, start: bytes) -> bool:
    """By its `start`, or by its name: a file damaged there must not be passed over."""
    if ".tfevents." in path.name:
        return False
    if _RECORD_SUFFIX.search(path.name) or SHARD_NAME.fullmatch(path.name):
        return True
    return _length(start) is not None or _length(binary_files.inflated_head(start)) is not None


def scan(path: Path, bad: BadRecords) -> Iterator[ScannedRecord]:
    """The sound records of a file, in order. The others are reported."""
    try:
        start = binary_files.head(path)
        is_packed = _length(start) is None and binary_files.inflated_head(start) is not None
        plain = str((binary_files.inflated(path) if is_packed else path).absolute())
    except DataError as error:
        bad.report(str(error))
        return
    size, offset, number, reader = os.path.getsize(plain), 0, 0, None
    while offset < size:
        try:
            reader = reader or compat.record_reader_at(plain, offset)
            reader.GetNext()
            content = reader.record()
        except tf.errors.OpError:
            reader = None
            cause, offset = _diagnose(plain, offset, size)
            bad.report(f"{path}, record {number}: {cause}.")
        else:
            if len(content) > MAX_RECORD_BYTES:
                bad.report(f"{path}, record {number}: is larger than the limit of 1 GiB.")
            else:
                yield ScannedRecord(content, path, number, plain, offset + _HEADER.size)
            offset += _HEADER.size + len(content) + _FOOTER_BYTES
        number += 1


class Features:
    """The features of a record that is a `tf.train.Example`."""

    def __init__(self, record: ScannedRecord) -> None:
        self._place = record.place
        try:
            self._features = tf.train.Example.FromString(record.content).features.feature
        except DecodeError:
            raise DataError(f"{self._place}: is not a tf.train.Example.") from None

    def __contains__(self, key: str) -> bool:
        return key in self._features

    def blob(self, key: str) -> bytes:
        return self._single(key, "bytes_list")

    def number(self, key: str) -> int:
        return self._single(key, "int64_list")

    def _single(self, key: str, kind: str) -> Any:
        if key not in self._features:
            present = ", ".join(sorted(self._features)) or "none"
            raise DataError(f"{self._place}: has no feature {key}. Its features are: {present}.")
        values = getattr(self._features[key], kind).value
        if len(values) != 1:
            raise DataError(f"{self._place}: {key} must be a {kind} of one value.")
        return values[0]


def _diagnose(path: str, offset: int, size: int) -> Tuple[str, int]:
    """What is wrong with the record at `offset`, and where the next one starts."""
    with binary_files.reading(path), open(path, "rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    length = _length(content[offset : offset + _HEADER.size])
    end = offset + _HEADER.size + (0 if length is None else length + _FOOTER_BYTES)
    if end > size:
        return "the file is cut short", size
    if length is not None:
        return "is damaged: its checksum is wrong", end
    return "is damaged: the checksum of its length is wrong", _next_header(content, offset)


def _next_header(content: mmap.mmap, offset: int) -> int:
    for match in _POSSIBLE_HEADER.finditer(content, offset + 1):
        header = content[match.start() : match.start() + _HEADER.size]
        if _HEADER.unpack(header)[0] < len(content) and _length(header) is not None:
            return match.start()
    return len(content)


def _length(header: Optional[bytes]) -> Optional[int]:
    """The length that a header gives, if its masked CRC-32C is right."""
    if header is None or len(header) < _HEADER.size:
        return None
    length, stored = _HEADER.unpack_from(header)
    crc = length ^ 0xFFFFFFFF
    for _ in range(64):
        crc = (crc >> 1) ^ (_CASTAGNOLI if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return length if ((crc >> 15 | crc << 17) + _CHECKSUM_MASK) & 0xFFFFFFFF == stored else None
