"""Keeps recently decoded images in a fixed amount of memory."""

import collections
import threading
from typing import Callable, Hashable, OrderedDict

from gradwire.pipelines.segmentation.samples import Pair

_DEFAULT_CAPACITY = 256 << 20


class PairCache:
    """A least-recently-used cache that is bounded in bytes and safe to share between threads."""

    def __init__(self, capacity: int = _DEFAULT_CAPACITY) -> None:
        self._room = capacity
        self._pairs: OrderedDict[Hashable, Pair] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, load: Callable[[], Pair]) -> Pair:
        with self._lock:
            if key in self._pairs:
                self._pairs.move_to_end(key)
                return self._pairs[key]
        pair = load()
        with self._lock:
            if key not in self._pairs:
                self._pairs[key] = pair
                self._room -= _size(pair)
            while self._room < 0:
                self._room += _size(self._pairs.popitem(last=False)[1])
        return pair


def _size(pair: Pair) -> int:
    return sum(array.nbytes for array in pair)
