"""The graph that takes each round of blocks from the preprocessors to the compute ranks."""

import contextlib
import itertools
import time
from pathlib import Path
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.collectives.host import session_with_own_thread
from gradwire.graphs import ArrayLike
from gradwire.pipelines.io.events import EventFile
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Schedule
from gradwire.pipelines.transport.loading import Loader
from gradwire.pipelines.transport.runners import FeedingRunner, Items, summarize_fullness

_QUEUE_NAMES = {
    "all_shared": "to_allgather",
    "single_bcast": "to_allgather",
    "multi_bcast": "to_bcast",
    "scatter": "to_scatter",
}
_QUEUED_BLOCKS = 4
_SUMMARY_SECONDS = 10.0


class Arrangement:
    """Every rank makes one, since they register its process sets together.

    In round r, preprocessor p loads block r * preprocessors + p: that many times `block_rows`
    slots in, and `block_rows` slots long.
    """

    def __init__(self, split: Split, rank: int, block_rows: int, row_bytes: int) -> None:
        self.split, self._rank = split, rank
        self.preprocessor = rank - split.first_preprocessor
        """This rank's number among the preprocessors, or a negative one."""
        self._block_rows, self._row_bytes = block_rows, row_bytes
        self.everyone = Group.of_all_ranks()
        if split.arrangement == "single_bcast":
            self._gatherers = self._group_of(range(split.first_preprocessor, split.ranks))
            self._audience = self._group_of(range(split.first_preprocessor + 1))

    def rounds(self, slots: int) -> int:
        return -(-slots // (self._block_rows * self.split.preprocessors))

    def slots(self, round_number: int) -> np.ndarray:
        """This preprocessor's block. To be scattered, it is sorted by where its rows go."""
        start = (round_number * self.split.preprocessors + self.preprocessor) * self._block_rows
        slots = np.arange(start, start + self._block_rows)
        if self.split.arrangement != "scatter":
            return slots
        return slots[np.argsort(slots % self.split.shards, kind="stable")]

    def shares(self, slots: np.ndarray) -> np.ndarray:
        """How many of a block's rows each rank gets under `scatter`."""
        return np.bincount(slots % self.split.shards, minlength=self.split.ranks).astype(np.int32)

    def move(self, block: Optional[Dict[str, tf.Tensor]], name: str) -> List[tf.Tensor]:
        """Takes a preprocessor's `rows` and `shares`. Returns the blocks that reach this rank."""
        split, everyone = self.split, self.everyone
        rows = self._blank(0) if block is None else block["rows"]
        if split.arrangement == "all_shared":
            return [everyone.allgather(rows, name)]
        # Where every rank's share is the whole, a broadcast scatters it without making copies.
        if split.arrangement == "multi_bcast" or (
            split.arrangement == "scatter" and split.is_ensemble
        ):
            blank = self._blank(self._block_rows)
            return [
                everyone.broadcast(rows if root == self._rank else blank, root, f"{name}_{root}")
                for root in range(split.first_preprocessor, split.ranks)
            ]
        if split.arrangement == "single_bcast":
            if self._gatherers is None:
                rows = self._blank(self._block_rows * split.preprocessors)
            else:
                rows = self._gatherers.allgather(rows, f"{name}_gather")
            if self._audience is not None:
                rows = self._audience.broadcast(rows, split.first_preprocessor, name)
            return [rows]
        if block is None:
            return [everyone.alltoall(rows, tf.zeros([split.ranks], tf.int32), name)]
        return [everyone.alltoall(rows, block["shares"], name)]

    def _blank(self, rows: int) -> tf.Tensor:
        return tf.zeros([rows, self._row_bytes], tf.uint8)

    def _group_of(self, ranks: range) -> Optional[Group]:
        process_set = roles.process_set_of(ranks)
        return Group(process_set) if self._rank in ranks else None


class Rounds:
    """One stream of blocks: a preprocessor's queue, the collectives, and the vote.

    Built in a graph of its own. All ranks call `run` together, `count` times at most.
    """

    def __init__(
        self, arrangement: Arrangement, loader: Loader, schedule: Schedule, name: str
    ) -> None:
        self._arrangement, self._loader, self._schedule = arrangement, loader, schedule
        slots = schedule.slots
        self.count = None if slots is None else arrangement.rounds(slots)
        self._runner: Optional[FeedingRunner] = None
        block, failed = None, tf.constant(False)
        if arrangement.preprocessor >= 0:
            queue_name = _QUEUE_NAMES[arrangement.split.arrangement]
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
