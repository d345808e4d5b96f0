"""Loads examples into blocks of rows, on several threads, and hands the blocks on in order."""

import collections
import hashlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Dict, Iterable, Iterator, Optional

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError, TrainingError, UsageError
from gradwire.pipelines.io.bad_records import require_most_readable
from gradwire.pipelines.order import Places, Schedule
from gradwire.pipelines.source import BulkSource, ExampleSource
from gradwire.pipelines.transport.rows import HOLE, LOADED, PADDING, aligned_empty, row_type

Stopped = Callable[[], bool]
OnSkip = Callable[[str], None]

# Bad records in a row, by whether the data is shuffled. In stored order, faults come together.
_LONGEST_RUN = {True: 32, False: 200}
_RUNS_BEFORE_A_SHARE = 4


class _HoleCount:
    """Counts one stream's holes in their order, so where it ends a job depends on no thread."""

    def __init__(self, is_shuffled: bool) -> None:
        self._longest_run = _LONGEST_RUN[is_shuffled]
        self._read = self._skipped = self._run = 0

    def add(self, rows: np.ndarray, faults: Dict[int, str]) -> None:
        used = rows["state"] != PADDING
        states = rows["state"][used]
        if states.size and HOLE not in states:  # Bulk sources have too many rows for the loop.
            self._read, self._run = self._read + states.size, 0
            return
        for state, fault in zip(states.tolist(), rows["example"][used].tolist()):
            self._read += 1
            if state != HOLE:
                self._run = 0
                continue
            self._skipped, self._run = self._skipped + 1, self._run + 1
            last = f"The last: {faults[fault]}"
            if self._run >= self._longest_run:
                raise DataError(
                    f"{self._run} records in a row cannot be read. Has the data been moved? {last}"
                )
            if self._read >= _RUNS_BEFORE_A_SHARE * self._longest_run:
                require_most_readable(self._skipped, self._read, "examples", last)


class Loader:
    """`on_skip` hears once of each bad record that this rank meets. Without it, they are errors."""

    def __init__(self, source: ExampleSource, threads: int, on_skip: Optional[OnSkip]) -> None:
        self.source = source
        self.row_type = row_type(source.signature)
        self._threads, self._on_skip = threads, on_skip
        self._lock = threading.Lock()
        self._faults: Dict[int, str] = {}

    def blocks(
        self, schedule: Schedule, slots: Iterable[np.ndarray], stopped: Stopped
    ) -> Iterator[np.ndarray]:
        """One block for each array of slots. It ends early, between examples, once stopped."""
        tally, left = _HoleCount(schedule.order.shuffle), threading.Event()

        def is_over() -> bool:
            return left.is_set() or stopped()

        with ThreadPoolExecutor(self._threads, "gradwire_load") as pool:
            loads = (
                pool.submit(self._load, schedule, block, schedule.places(block), is_over)
                for block in slots
            )
            try:
                pending = collections.deque(itertools.islice(loads, self._threads))
                while pending:
                    # One more than the threads, so that none waits while a block is handed on.
                    pending.extend(itertools.islice(loads, 1))
                    rows = pending.popleft().result()
                    if rows is None:
                        return
                    tally.add(rows, self._faults)
                    yield rows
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
            arrays = self.source.load_many(used.examples, schedule.bulk_seeds(used))
            for name, values in arrays.items():
                columns[name][is_used] = values
            return rows
        for number in np.flatnonzero(is_used):
            if stopped():
                return None
            position, index = int(places.positions[number]), int(places.examples[number])
            try:
                example = self._example(index, schedule.seed(position, index))
            except DataError as error:
                rows["state"][number], rows["example"][number] = HOLE, self._skip(error)
                continue
            for name, column in columns.items():
                column[number] = example[name]
        return rows

    def _example(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        try:
            example = self.source.load(index, seed)
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            # TensorFlow's loops would take these for the end of the data.
            raise TrainingError(f"Loading example {index} raised {error!r}.") from error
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

    def _skip(self, error: DataError) -> int:
        """A number for the bad record, alike on all ranks. Its message names it; an index does not,
        since many crops come from one image."""
        if self._on_skip is None:
            raise error
        digest = hashlib.blake2b(ascii(str(error)).encode(), digest_size=7).digest()
        fault = int.from_bytes(digest, "little")
        with self._lock:
            if fault not in self._faults:
                self._faults[fault] = str(error)
                self._on_skip(str(error))
        return fault


def _fits(value: np.ndarray, dtype: np.dtype) -> bool:
    return bool(np.can_cast(value.dtype, dtype, "same_kind"))
