"""Loads examples into blocks of rows, on several threads, and hands the blocks on in order."""

import collections
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Deque, Iterable, Iterator, Optional, Set

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError, TrainingError, UsageError
from gradwire.pipelines.batches import BulkSource, ExampleSource
from gradwire.pipelines.rows import HOLE, LOADED, PADDING, aligned_empty, row_type
from gradwire.pipelines.schedule import Places, Schedule

Stopped = Callable[[], bool]
OnSkip = Callable[[str], None]

_HOPELESS_SKIPS = 200


class Loader:
    """`on_skip` hears once of each bad record that this rank meets. Without it, they are errors."""

    def __init__(self, source: ExampleSource, threads: int, on_skip: Optional[OnSkip]) -> None:
        self.source = source
        self.row_type = row_type(source.signature)
        self._threads, self._on_skip = threads, on_skip
        self._lock = threading.Lock()
        self._reported: Set[int] = set()
        self._skips = 0
        self._has_loaded = False

    def blocks(
        self, schedule: Schedule, slots: Iterable[np.ndarray], stopped: Stopped
    ) -> Iterator[np.ndarray]:
        """One block for each array of slots. It ends early, between examples, once stopped."""
        pending: Deque[Future] = collections.deque()
        left = threading.Event()

        def is_over() -> bool:
            return left.is_set() or stopped()

        with ThreadPoolExecutor(self._threads, "gradwire_load") as pool:
            try:
                for block in slots:
                    places = schedule.places(block)
                    pending.append(pool.submit(self._load, schedule, block, places, is_over))
                    # One more than the threads, so that none waits while a block is handed on.
                    if len(pending) > self._threads:
                        rows = pending.popleft().result()
                        if rows is None:
                            return
                        yield rows
                while pending and pending[0].result() is not None:
                    yield pending.popleft().result()
            finally:
                left.set()

    def _load(
        self, schedule: Schedule, slots: np.ndarray, places: Places, stopped: Stopped
    ) -> Optional[np.ndarray]:
        if stopped():
            return None
        rows, is_used = aligned_empty([len(slots)], self.row_type), places.examples >= 0
        rows["slot"], (rows["position"], rows["example"]) = slots, places
        rows["state"] = np.where(is_used, LOADED, PADDING)
        columns = {name: rows["arrays"][name] for name in self.source.signature}
        if isinstance(self.source, BulkSource):
            used = Places(places.positions[is_used], places.examples[is_used])
            for name, values in self.source.load_many(
                used.examples, schedule.bulk_seeds(used)
            ).items():
                columns[name][is_used] = values
            return rows
        for number in np.flatnonzero(is_used):
            if stopped():
                return None
            position, index = int(places.positions[number]), int(places.examples[number])
            example = self._example(index, schedule.seed(position, index))
            if example is None:
                rows["state"][number] = HOLE
                continue
            for name, column in columns.items():
                column[number] = example[name]
        return rows

    def _example(self, index: int, seed: int) -> Optional[dict]:
        try:
            example = self.source.load(index, seed)
        except DataError as error:
            self._skip(index, error)
            return None
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            # TensorFlow's loops would take these for the end of the data.
            raise TrainingError(f"Loading example {index} raised {error!r}.") from error
        self._has_loaded = True
        # NumPy would otherwise broadcast or cast a wrong array into the row, in silence.
        for name, (dtype, shape) in self.source.signature.items():
            value = np.asarray(example[name]) if name in example else None
            if value is None or value.shape != tuple(shape) or not _fits(value, dtype):
                got = "missing" if value is None else f"{value.dtype} {value.shape}"
                raise UsageError(
                    f"{type(self.source).__name__} declares {name!r} as {np.dtype(dtype)} "
                    f"{tuple(shape)}, but in example {index} it is {got}."
                )
        return example

    def _skip(self, example: int, error: DataError) -> None:
        if self._on_skip is None:
            raise error
        with self._lock:
            self._skips += 1
            if self._skips >= _HOPELESS_SKIPS and not self._has_loaded:
                raise DataError(f"None of the first {_HOPELESS_SKIPS} records can be read. {error}")
            if example not in self._reported:
                self._reported.add(example)
                self._on_skip(str(error))


def _fits(value: np.ndarray, dtype: np.dtype) -> bool:
    return bool(np.can_cast(value.dtype, dtype, "same_kind"))
