"""Loads examples into blocks of rows, on several threads, and hands the blocks on in order."""

import collections
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Deque, Iterable, Iterator, List, Optional, Sequence, Set

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError, TrainingError, UsageError
from gradwire.pipelines.batches import ExampleSource
from gradwire.pipelines.rows import HOLE, LOADED, PADDING, aligned_empty, row_type
from gradwire.pipelines.schedule import Schedule, Ticket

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
        self, schedule: Schedule, slots: Iterable[Sequence[int]], stopped: Stopped
    ) -> Iterator[np.ndarray]:
        """One block for each sequence of slots. It ends early, between examples, once stopped."""
        pending: Deque[Future] = collections.deque()
        left = threading.Event()

        def is_over() -> bool:
            return left.is_set() or stopped()

        with ThreadPoolExecutor(self._threads, "gradwire_load") as pool:
            try:
                for block in slots:
                    tickets = [schedule.ticket(slot) for slot in block]
                    pending.append(pool.submit(self._load, block, tickets, is_over))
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
        self, slots: Sequence[int], tickets: List[Optional[Ticket]], stopped: Stopped
    ) -> Optional[np.ndarray]:
        rows = aligned_empty([len(slots)], self.row_type)
        columns = {name: rows["arrays"][name] for name in self.source.signature}
        states = []
        for number, ticket in enumerate(tickets):
            if stopped():
                return None
            example = ticket and self._example(ticket)
            states.append(LOADED if example else HOLE if ticket else PADDING)
            for name, column in columns.items():
                column[number] = example[name] if example else 0
        rows["slot"], rows["state"] = slots, states
        rows["position"] = [ticket.position if ticket else -1 for ticket in tickets]
        rows["example"] = [ticket.example if ticket else -1 for ticket in tickets]
        return rows

    def _example(self, ticket: Ticket) -> Optional[dict]:
        try:
            example = self.source.load(ticket.example, ticket.seed)
        except DataError as error:
            self._skip(ticket.example, error)
            return None
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            # TensorFlow's loops would take these for the end of the data.
            raise TrainingError(f"Loading example {ticket.example} raised {error!r}.") from error
        self._has_loaded = True
        # NumPy would otherwise broadcast or cast a wrong array into the row, in silence.
        for name, (dtype, shape) in self.source.signature.items():
            value = np.asarray(example[name]) if name in example else None
            if value is None or value.shape != tuple(shape) or not _fits(value, dtype):
                got = "missing" if value is None else f"{value.dtype} {value.shape}"
                raise UsageError(
                    f"{type(self.source).__name__} declares {name!r} as {np.dtype(dtype)} "
                    f"{tuple(shape)}, but in example {ticket.example} it is {got}."
                )
        return example

    def _skip(self, example: int, error: DataError) -> None:
        if self._on_skip is None:
            raise error
        with self._lock:
            self._skips += 1
            if self._skips >= _HOPELESS_SKIPS and not self._has_loaded:
                raise DataError(f"None of the first {self._skips} records can be read. {error}")
            if example not in self._reported:
                self._reported.add(example)
                self._on_skip(str(error))


def _fits(value: np.ndarray, dtype: np.dtype) -> bool:
    return bool(np.can_cast(value.dtype, dtype, "same_kind"))
