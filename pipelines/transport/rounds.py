"""The graph of one stream of blocks: a preprocessor's queue, the collectives, and the vote."""

import contextlib
import itertools
import time
from pathlib import Path
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.graphs import ArrayLike, host_only
from gradwire.pipelines.io.events import EventFile
from gradwire.pipelines.order import Schedule
from gradwire.pipelines.transport.arrangements import QUEUE_NAMES, Arrangement
from gradwire.pipelines.transport.loading import Loader
from gradwire.pipelines.transport.queues import summarize_fullness
from gradwire.pipelines.transport.runners import FeedingRunner, Items

_QUEUED_BLOCKS = 4
_SUMMARY_SECONDS = 10.0


def session_with_own_thread() -> tf.Session:
    """On the default graph, with a thread of its own, so that it never waits for a model's ops."""
    config = host_only(use_per_session_threads=True, inter_op_parallelism_threads=1)
    return tf.Session(config=config)


class Rounds:
    """Built in a graph of its own. All ranks call `run` together, `count` times at most."""

    def __init__(
        self, arrangement: Arrangement, loader: Loader, schedule: Schedule, name: str
    ) -> None:
        self._arrangement, self._loader, self._schedule = arrangement, loader, schedule
        slots = schedule.slots
        self.count = None if slots is None else arrangement.rounds(slots)
        self._runner: Optional[FeedingRunner] = None
        block, failed = None, tf.constant(False)
        if arrangement.preprocessor >= 0:
            queue_name = QUEUE_NAMES[arrangement.split.arrangement]
            dtypes = {"rows": np.uint8, "shares": np.int32}
            self._runner = FeedingRunner(queue_name, _QUEUED_BLOCKS, dtypes, self._blocks)
            self._summary = summarize_fullness(queue_name, self._runner.queue, _QUEUED_BLOCKS)
            block = self._runner.queue.dequeue()
            failed = block.pop("failed")
        self._vote = tf.placeholder(tf.int64, [])
        mine = tf.reshape([self._vote, tf.cast(failed, tf.int64)], [1, 2])
        self._fetches = arrangement.everyone.allgather(mine, f"{name}_vote")
        self._fetches = [self._fetches, *arrangement.move(block, name)]
        self.error: Optional[Exception] = None
        """Why this rank could not load its block."""

    @contextlib.contextmanager
    def running(self, log_dir: Optional[Path]) -> Iterator[None]:
        coordinator = tf.train.Coordinator()
        with session_with_own_thread() as self._session, contextlib.ExitStack() as stack:
            self._run = self._session.make_callable(self._fetches, [self._vote])
            self._writer, self._logged_at, self._done = None, 0.0, 0
            if self._runner is not None:
                if log_dir is not None:
                    self._writer = stack.enter_context(contextlib.closing(EventFile(log_dir)))
                self._runner.create_threads(self._session, coordinator, daemon=True, start=True)
            try:
                yield
            finally:
                coordinator.request_stop()
                coordinator.join()

    @property
    def is_done(self) -> bool:
        return self._done == self.count

    def run(self, vote: int) -> Tuple[Sequence[int], bool, List[np.ndarray]]:
        """Returns every rank's vote, whether any failed to load, and the blocks that arrived."""
        if self._writer is not None and time.monotonic() > self._logged_at + _SUMMARY_SECONDS:
            self._logged_at = time.monotonic()
            self._writer.add_summary(self._session.run(self._summary), self._done)
        votes, *parts = self._run(vote)
        self._done += 1
        arrived = [part.reshape(-1).view(self._loader.row_type) for part in parts]
        return votes[:, 0].tolist(), bool(votes[:, 1].any()), arrived

    def _blocks(self, session: tf.Session, stopped: Callable[[], bool]) -> Items:
        numbers: Iterable[int] = itertools.count() if self.count is None else range(self.count)
        slots = map(self._arrangement.slots, numbers)
        try:
            for rows in self._loader.blocks(self._schedule, slots, stopped):
                yield self._element(rows)
        except Exception as error:
            # The others are waiting in the round's collectives, so it is still sent a block.
            self.error = error
            blank = np.zeros(len(self._arrangement.slots(0)), self._loader.row_type)
            yield {**self._element(blank), "failed": True}

    def _element(self, rows: np.ndarray) -> Dict[str, ArrayLike]:
        shares = self._arrangement.shares(rows["slot"])
        return {"rows": rows.view(np.uint8).reshape(len(rows), -1), "shares": shares}
