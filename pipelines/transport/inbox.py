"""Batches on their way from the thread that receives them to the session that asked for them."""

import collections
import threading
from typing import Callable, Deque, Iterator, Optional

from gradwire.pipelines.transport.rows import Batch

_CAPACITY = 2
_POLL_SECONDS = 0.05


class Inbox:
    """Putting never blocks: the receiver asks `is_full`, and has the preprocessors pause."""

    def __init__(self, position: int, changed: threading.Condition) -> None:
        self.position = position
        """Where the next batch to be put starts."""
        self.is_abandoned = False
        self._changed = changed
        self._batches: Deque[Batch] = collections.deque()
        self._has_ended = False
        self._error: Optional[BaseException] = None

    @property
    def is_full(self) -> bool:
        return len(self._batches) >= _CAPACITY

    def put(self, batch: Batch) -> None:
        with self._changed:
            self._batches.append(batch)
            self.position = batch.step.next_position
            self._changed.notify_all()

    def end(self, error: Optional[BaseException] = None) -> None:
        with self._changed:
            self._has_ended, self._error = True, error
            self._changed.notify_all()

    def batches(self, stopped: Callable[[], bool]) -> Iterator[Batch]:
        try:
            while not stopped():
                with self._changed:
                    self._changed.wait_for(lambda: self._batches or self._has_ended, _POLL_SECONDS)
                    if not self._batches and self._has_ended:
                        break
                    if not self._batches:
                        continue
                    batch = self._batches.popleft()
                    self._changed.notify_all()
                yield batch
            if self._error is not None:
                raise self._error
        finally:
            with self._changed:
                self.is_abandoned = True
                self._changed.notify_all()
