"""Decoded images, in one temporary file for all of a job's ranks on a host.

The file has no name, so it ends with the job, however that ends. An image is mapped only while it
is in use. So a crop reads just its own rows, and the system decides what stays in memory. Nothing
is evicted, since an epoch would evict each image just before its next use.
"""

import contextlib
import fcntl
import functools
import hashlib
import mmap
import os
import re
import shutil
import struct
import tempfile
import threading
from typing import Callable, Dict, Iterator, Optional, Tuple

import numpy as np

from gradwire.errors import UsageError

LIMIT = "GRADWIRE_IMAGE_CACHE_GB"
_USUAL_GIB = 16

_JOB_FOLDER = "OMPI_MCA_orte_jobfam_session_dir"
# A key's digest, and the shape of the pixels that follow.
_HEADER = struct.Struct("20s3i")
# An image takes a multiple of this in the file, which also bounds each rank's index.
_SLOT_BYTES = 1 << 16


class ImageCache:
    """Of uint8 arrays with three axes. Threads may share it, and processes may share its file."""

    def __init__(self, descriptor: int, limit: int) -> None:
        self._descriptor, self._limit, self._end = descriptor, limit, 0
        self._index: Dict[bytes, Tuple[int, Tuple[int, ...]]] = {}
        self._lock = threading.Lock()

    @property
    def has_room(self) -> bool:
        return self._end < self._limit

    def find(self, *key: object) -> Optional[np.ndarray]:
        return self._find(_digest(key)) if self._limit or self._index else None

    def get(self, decode: Callable[[], np.ndarray], *key: object) -> np.ndarray:
        """The parts of `key` are bytes, or have a `repr` that is the same in every process."""
        digest = _digest(key)
        pixels = self._find(digest)
        if pixels is None:
            pixels = decode()
            if self.has_room and pixels.dtype == np.uint8:
                with self._catching_up():
                    self._append(digest, np.ascontiguousarray(pixels))
        return pixels

    def _find(self, digest: bytes) -> Optional[np.ndarray]:
        if digest not in self._index and self.has_room:
            with self._catching_up():
                pass
        if digest not in self._index:
            return None
        start, shape = self._index[digest]
        size = _HEADER.size + shape[0] * shape[1] * shape[2]
        mapped = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ, offset=start)
        return np.ndarray(shape, np.uint8, mapped, _HEADER.size)

    @contextlib.contextmanager
    def _catching_up(self) -> Iterator[None]:
        """Indexes what other ranks have added, and keeps them out of the file for a while."""
        with self._lock:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            try:
                while self._end < os.fstat(self._descriptor).st_size:
                    digest, *shape = _HEADER.unpack(
                        os.pread(self._descriptor, _HEADER.size, self._end)
                    )
                    self._index[digest] = self._end, tuple(shape)
                    self._end += _HEADER.size + shape[0] * shape[1] * shape[2]
                    self._end += -self._end % _SLOT_BYTES
                yield
            finally:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _append(self, digest: bytes, pixels: np.ndarray) -> None:
        size, parts = (
            _HEADER.size + pixels.nbytes,
            [_HEADER.pack(digest, *pixels.shape), pixels.data],
        )
        if digest in self._index:
            return
        with contextlib.suppress(OSError):  # A full disk only costs time.
            if (
                self._end + size <= self._limit
                and os.pwritev(self._descriptor, parts, self._end) == size
            ):
                return
        os.ftruncate(self._descriptor, self._end)
        self._limit = self._end


@functools.lru_cache(maxsize=None)
def _opened() -> ImageCache:
    text = os.environ.get(LIMIT, str(_USUAL_GIB))
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise UsageError(f"{LIMIT} is {text!r}; it must be a number, 0 or more.")
    try:
        with tempfile.TemporaryFile(prefix="gradwire-") as file:
            descriptor = os.dup(file.fileno())
    except OSError:
        return ImageCache(-1, 0)
    # Each rank notes its descriptor in the folder that MPI keeps for the job, and takes the first.
    with contextlib.suppress(OSError, KeyError):
        note = os.path.join(os.environ[_JOB_FOLDER], "gradwire_images")
        with open(note, "a+") as lines:
            print(f"/proc/{os.getpid()}/fd/{descriptor}", file=lines, flush=True)
            lines.seek(0)
            first = lines.readline().strip()
        if os.stat(first).st_nlink == 0:
            descriptor = os.open(first, os.O_RDWR)
    # Checkpoints may need the same disk.
    free = shutil.disk_usage(tempfile.gettempdir()).free
    return ImageCache(descriptor, min(int(float(text) * 2**30), free // 2))


_opening = threading.Lock()


def image_cache() -> ImageCache:
    """This host's."""
    with _opening:
        return _opened()


def _digest(key: Tuple[object, ...]) -> bytes:
    digest = hashlib.sha1()
    for part in key:
        digest.update(part if isinstance(part, bytes) else ascii([part]).encode())
    return digest.digest()
