"""Examples as they travel: one row of bytes each, with the image, its label and its position.

Since one collective moves whole rows, nothing can part an image from its label.
"""

from typing import Dict, Iterator, List, NamedTuple, Sequence

import numpy as np

from gradwire.errors import TrainingError
from gradwire.pipelines.order import BatchSpan, Schedule
from gradwire.pipelines.source import Signature

LOADED, HOLE, PADDING = 0, 1, 2
_HEADER = ("slot", "position", "example", "state")
_ALIGNMENT = 64


class Batch(NamedTuple):
    """One shard's part of a step. It is short where a record was skipped or the data has ended."""

    arrays: Dict[str, np.ndarray]
    positions: np.ndarray
    holes: np.ndarray
    """A number for each skipped example, which is the same for those of one bad record."""
    step: BatchSpan


def row_type(signature: Signature) -> np.dtype:
    arrays = np.dtype([(name, *spec) for name, spec in signature.items()], align=True)
    return np.dtype([*((name, np.int64) for name in _HEADER), ("arrays", arrays)], align=True)


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An array that TensorFlow takes as a feed without copying it."""
    length = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(length + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + length].view(dtype).reshape(shape)


class Assembler:
    """Picks one shard's rows from those that arrive, and makes batches of them in slot order."""

    def __init__(self, schedule: Schedule, shard: int) -> None:
        self._schedule, self._shard = schedule, shard
        self._taken = 0
        self._parts: List[np.ndarray] = []

    def add(self, rows: np.ndarray) -> Iterator[Batch]:
        """Takes a block. Its rows of this shard are evenly spaced, as slots are."""
        schedule, size = self._schedule, self._schedule.order.batch_size
        mine = np.flatnonzero(rows["slot"] % schedule.shards == self._shard)
        if not mine.size:
            return
        rows = rows[mine[0] : mine[-1] + 1 : mine[1] - mine[0] if mine.size > 1 else 1]
        expected = (self._taken + np.arange(len(rows))) * schedule.shards + self._shard
        if not np.array_equal(rows["slot"], expected):
            raise TrainingError(f"Slots {rows['slot']} arrived where {expected} were due.")
        while len(rows):
            room = size - self._taken % size
            self._parts.append(rows[:room])
            self._taken += len(self._parts[-1])
            rows = rows[room:]
            if self._taken % size == 0:
                parts, self._parts = self._parts, []
                if any((part["state"] != PADDING).any() for part in parts):
                    yield _join(parts, schedule.step(self._taken // size - 1))


def _join(parts: List[np.ndarray], step: BatchSpan) -> Batch:
    header = {name: np.concatenate([part[name] for part in parts]) for name in _HEADER}
    loaded = header["state"] == LOADED
    arrays = {}
    for name in parts[0]["arrays"].dtype.names:
        columns = [part["arrays"][name] for part in parts]
        values = np.concatenate(
            columns, out=aligned_empty((len(loaded), *columns[0].shape[1:]), columns[0].dtype)
        )
        arrays[name] = values if loaded.all() else values[loaded]
    holes = header["example"][header["state"] == HOLE]
    return Batch(arrays, header["position"][loaded], holes, step)
