"""Keeps decoded images, so that a crop of a large photograph does not decode it again."""

import contextlib
import functools
import mmap
import shutil
import tempfile
import threading
import weakref
from typing import IO, Callable, Dict, Hashable, Optional, Tuple

import numpy as np

from gradwire.pipelines.segmentation.samples import Pair

MEMORY_BYTES, DISK_BYTES = 256 << 20, 16 << 30


class PairCache:
    """The first pairs stay in memory, and further ones go to a temporary file that has no name.

    A pair in the file is mapped only while it is in use, so a crop reads just its own rows. What
    fits in neither place is loaded each time. Threads may share the cache.
    """

    def __init__(self, memory: int = MEMORY_BYTES, disk: int = DISK_BYTES) -> None:
        self._memory, self._disk = memory, disk
        self._kept: Dict[Hashable, Callable[[], Pair]] = {}
        self._file: Optional[IO[bytes]] = None
        self._lock = threading.Lock()

    def get(self, key: Hashable, load: Callable[[], Pair]) -> Pair:
        if key in self._kept:
            return self._kept[key]()
        pair = load()
        # A full or read-only disk only costs time.
        with self._lock, contextlib.suppress(OSError):
            if key not in self._kept:
                self._keep(key, pair)
        return pair

    def _keep(self, key: Hashable, pair: Pair) -> None:
        size = sum(array.nbytes for array in pair)
        if size <= self._memory:
            self._memory -= size
            self._kept[key] = lambda: pair
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="gradwire-", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.tell()
        start += -start % mmap.ALLOCATIONGRANULARITY
        # Other ranks, and checkpoints, may need the same disk.
        if start + size > min(self._disk, shutil.disk_usage(tempfile.gettempdir()).free // 2):
            return
        self._file.seek(start)
        if sum(self._file.write(array.tobytes()) for array in pair) == size:
            self._kept[key] = functools.partial(_mapped, self._file, start, pair[0].shape)


def _mapped(file: IO[bytes], start: int, shape: Tuple[int, int, int]) -> Pair:
    height, width, channels = shape
    size = height * width * (channels + 1)
    pixels = np.frombuffer(
        mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start), np.uint8
    )
    image, mask = np.split(pixels, [height * width * channels])
    return image.reshape(shape), mask.reshape(height, width)
