"""Reading parts of large files, and unpacking compressed ones so that parts can be read."""

import contextlib
import functools
import gzip
import hashlib
import os
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Callable, Iterable, Iterator, Optional, Tuple, Union

import numpy as np

from gradwire.errors import DataError
from gradwire.files import atomic_write, file_lock, gradwire_home

BLOCK_BYTES = 1 << 20

_GZIP_START = b"\x1f\x8b"
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_HEAD_BYTES = 4096
_READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile, NotImplementedError)


@contextlib.contextmanager
def reading(place: Union[Path, str]) -> Iterator[None]:
    """Turns a failure to read or to unpack into a `DataError`."""
    try:
        yield
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{place}: cannot be read: {cause}.") from None


def read_at(path: Union[Path, str], offset: int, size: int, place: str) -> bytes:
    """Exactly `size` bytes. No file stays open, so there may be any number of them."""
    with reading(place), open(path, "rb", buffering=0) as file:
        content = os.pread(file.fileno(), size, offset)
    if len(content) < size:
        raise DataError(f"{place}: the file is cut short.")
    return content


class FileArray:
    """A C-ordered array in a file. Unlike a memory map, it raises if the file shrinks."""

    def __init__(
        self, path: Path, offset: int, dtype: np.dtype, shape: Tuple[int, ...], place: str
    ) -> None:
        self.dtype, self.shape = np.dtype(dtype), shape
        self._path, self._offset, self._place = str(path.absolute()), offset, place
        self._row_bytes = self.dtype.itemsize * int(np.prod(shape[1:]))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Union[int, slice]) -> np.ndarray:
        """One row, or consecutive ones."""
        if not isinstance(rows, slice):
            row = range(len(self))[rows]
            return self[row : row + 1][0]
        start, stop, _ = rows.indices(len(self))
        content = read_at(
            self._path,
            self._offset + start * self._row_bytes,
            (stop - start) * self._row_bytes,
            f"{self._place}, record {start}",
        )
        return np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])


def head(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def inflated_head(start: bytes) -> Optional[bytes]:
    """What the start of a gzip or zlib file unpacks to. None for any other."""
    try:
        return zlib.decompressobj(_GZIP_OR_ZLIB).decompress(start, 64) or None
    except zlib.error:
        return None


def inflated(path: Path) -> Path:
    """The unpacked copy of a gzip or zlib file."""
    unpack = _gunzip if head(path).startswith(_GZIP_START) else _inflate
    return unpacked(path, "", functools.partial(unpack, path))


def unpacked(path: Path, member: str, blocks: Callable[[], Iterable[bytes]]) -> Path:
    """A file that holds `blocks()`, made once for each version of `path`, whichever rank asks."""
    with reading(path):
        status = path.stat()
    version = (os.path.realpath(path), member, status.st_size, status.st_ctime_ns)
    name = hashlib.sha256(ascii(version).encode()).hexdigest()[:32]
    try:
        return _fill(gradwire_home() / "unpacked" / name, path, blocks)
    except OSError:
        with reading(path):
            return _fill(Path(_temporary_folder().name) / name, path, blocks)


def _fill(copy: Path, path: Path, blocks: Callable[[], Iterable[bytes]]) -> Path:
    if copy.exists():
        return copy
    with file_lock(copy.with_suffix(".lock")):
        if not copy.exists():
            for abandoned in copy.parent.glob(f"{copy.name}.*.partial"):
                abandoned.unlink()
            with atomic_write(copy) as file:
                file.writelines(_within_free_space(path, blocks, copy.parent))
    return copy


def _within_free_space(
    path: Path, blocks: Callable[[], Iterable[bytes]], folder: Path
) -> Iterator[bytes]:
    room = shutil.disk_usage(str(folder)).free // 2
    with reading(path):
        for block in blocks():
            room -= len(block)
            if room < 0:
                raise DataError(
                    f"{path}: unpacks to more than half of the free space in {folder}. Unpack it "
                    "yourself, or set GRADWIRE_HOME to a folder on a larger disk."
                )
            yield block


@functools.lru_cache(maxsize=None)
def _temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """Removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="gradwire-")


def _gunzip(path: Path) -> Iterator[bytes]:
    with gzip.open(path) as file:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")


def _inflate(path: Path) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    with path.open("rb") as file:
        while not stream.eof:
            packed = stream.unconsumed_tail or file.read(BLOCK_BYTES)
            block = stream.decompress(packed, BLOCK_BYTES)
            if not packed and not block:
                raise EOFError("the compressed data is cut short")
            yield block
