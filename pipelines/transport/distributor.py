"""The one thread on each rank that drives a pipeline's collectives, for as long as the job lasts.

Every round of blocks comes with a vote, in which each compute rank says what it needs. So all
ranks start, pause and stop after the same round, and none is left inside a collective. While there
is nothing to move they still vote now and then, which keeps Horovod from reporting a stall.
"""

import atexit
import collections
import enum
import itertools
import threading
from pathlib import Path
from typing import Any, Callable, Deque, Iterator, List, Optional, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import collective_name
from gradwire.collectives.host import HostChannel
from gradwire.errors import DataError, TrainingError, UsageError
from gradwire.pipelines.order import Order, Schedule
from gradwire.pipelines.transport.loading import Loader
from gradwire.pipelines.transport.rounds import Arrangement, Rounds
from gradwire.pipelines.transport.rows import Assembler, Batch
from gradwire.runtime import leaving

_INBOX_CAPACITY = 2
_POLL_SECONDS = 0.05
_PAUSE_SECONDS = 1.0
# A process's first session fixes its thread counts, so the user's gets time to be the first.
_FIRST_PAUSE_SECONDS = 40.0
# How often a member of an ensemble asks before the stream starts without those that do not.
_PATIENT_VOTES = 4
_SHUT_DOWN = ("Horovod has been shut down", "Horovod has not been initialized")

_serial_numbers = itertools.count()
_running: List["Distributor"] = []


class Inbox:
    """Batches on their way from the thread that receives them to the session that asked for them.

    Putting never blocks: the receiver asks `is_full`, and has the preprocessors pause.
    """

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
        return len(self._batches) >= _INBOX_CAPACITY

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


class Vote(enum.IntEnum):
    NOTHING = 0
    BATCHES = 1
    PAUSE = 2
    QUIT = 3
    JOIN = 4
    """A member of an ensemble has opened a session that the running stream does not serve."""


_READING = (Vote.BATCHES, Vote.PAUSE)


class Distributor:
    """Every rank makes one for each pipeline, in the same order."""

    def __init__(
        self, arrangement: Arrangement, loader: Loader, order: Order, log_dir: Optional[Path]
    ) -> None:
        self._arrangement, self._loader, self._order = arrangement, loader, order
        self._log_dir, self._split = log_dir, arrangement.split
        self._rank = arrangement.everyone.rank
        self._computes = self._rank < self._split.compute_ranks
        self._name = collective_name(f"pipeline {next(_serial_numbers)}")
        self._changed = threading.Condition()
        self._inbox: Optional[Inbox] = None
        self._is_quitting = False
        self._error: Optional[BaseException] = None
        self.has_ended = threading.Event()
        threading.Thread(target=self._main, name=self._name, daemon=True).start()
        _running.append(self)
        atexit.register(self.close)  # Handlers run last first, so before Horovod's.

    def batches(self, position: int, stopped: Callable[[], bool]) -> Iterator[Batch]:
        """This compute rank's batches. One model's start to come once all its ranks have asked."""
        with self._changed:
            if self._inbox is not None and not self._inbox.is_abandoned:
                raise UsageError(
                    "Two sessions are reading one Pipeline. Close the first, or make another "
                    "Pipeline for the second."
                )
            inbox = self._inbox = Inbox(position, self._changed)
            if self.has_ended.is_set():
                inbox.end(self._reason_for_ending())
            self._changed.notify_all()
        return inbox.batches(stopped)

    def close(self) -> None:
        """On a compute rank, ends the pipeline. A dedicated preprocessor waits for that."""
        with self._changed:
            self._is_quitting = True
            self._changed.notify_all()
        self.has_ended.wait()
        if self in _running:
            _running.remove(self)
            atexit.unregister(self.close)

    def _main(self) -> None:
        try:
            self._wait(lambda: self._inbox is not None or self._is_quitting, _FIRST_PAUSE_SECONDS)
            self._channel = HostChannel(self._arrangement.everyone, self._name)
            self._require_same_pipeline()
            self._serve_sessions()
        except BaseException as error:
            if not any(text in str(error) for text in _SHUT_DOWN):
                self._error = error
        with self._changed:
            if self._inbox is not None:
                self._inbox.end(self._reason_for_ending())
            self.has_ended.set()

    def _reason_for_ending(self) -> BaseException:
        return self._error or TrainingError(
            "The input pipeline has ended, because another compute rank has left the job."
        )

    def _require_same_pipeline(self) -> None:
        source = self._loader.source
        mine = {
            "number of examples": len(source),
            "form of an example": str(source.signature),
            **self._order._asdict(),
            **self._split._asdict(),
            "block size": len(self._arrangement.slots(0)),
        }
        everyone = self._channel.allgather(mine)
        for rank, theirs in enumerate(everyone):
            for key, value in theirs.items():
                if value != everyone[0][key]:
                    raise UsageError(
                        f"All ranks must build the same Pipeline, but the {key} is "
                        f"{everyone[0][key]} on rank 0 and {value} on rank {rank}."
                    )

    def _serve_sessions(self) -> None:
        was_agreed, times_asked = False, 0
        while True:
            self._wait(lambda: self._own_vote(self._inbox) != Vote.NOTHING, _PAUSE_SECONDS)
            with self._changed:
                inbox, vote = self._inbox, self._own_vote(self._inbox)
            gathered = self._channel.allgather([vote, inbox and inbox.position])
            votes, positions = zip(*gathered[: self._split.compute_ranks])
            if self._is_over(votes):
                return
            asked = [at for vote, at in zip(votes, positions) if vote in _READING]
            times_asked = times_asked + 1 if asked else 0
            # A member may never ask: it has no steps left, and is waiting for the others.
            is_agreed = Vote.NOTHING not in votes or (
                self._split.is_ensemble and times_asked >= _PATIENT_VOTES
            )
            # Twice, because a vote that had to wait may speak for a session that has since closed.
            if not (is_agreed and was_agreed):
                was_agreed = is_agreed
                continue
            was_agreed, times_asked = False, 0
            if self._stream(inbox, min(asked) if self._split.is_ensemble else asked[0]):
                return

    def _stream(self, inbox: Optional[Inbox], position: int) -> bool:
        """Serves one session of every compute rank. Returns whether the job is over."""
        schedule = Schedule(len(self._loader.source), self._order, self._split.shards, position)
        assembler = Assembler(schedule, self._rank % schedule.shards)
        votes: Sequence[int] = [Vote.BATCHES]
        with tf.Graph().as_default():
            rounds = Rounds(self._arrangement, self._loader, schedule, self._name)
            with rounds.running(self._log_dir):
                while not rounds.is_done:
                    votes = votes[: self._split.compute_ranks]
                    if self._is_over(votes):
                        return True
                    if Vote.JOIN in votes:
                        return False  # The inboxes stay open, for a stream that serves them all.
                    if Vote.PAUSE in votes:
                        self._wait(lambda: self._own_vote(inbox) != Vote.PAUSE, _PAUSE_SECONDS)
                        votes = self._channel.allgather(self._own_vote(inbox))
                        continue
                    if Vote.BATCHES not in votes:
                        break
                    votes, has_failed, blocks = rounds.run(self._own_vote(inbox))
                    if has_failed:
                        raise self._share_error(rounds.error)
                    if inbox is not None and not inbox.is_abandoned:
                        self._deliver(blocks, assembler, inbox)
        with self._changed:
            if inbox is not None:
                inbox.end()
            if self._inbox is inbox:
                self._inbox = None
        return False

    def _deliver(self, blocks: Sequence[np.ndarray], assembler: Assembler, inbox: Inbox) -> None:
        for block in blocks:
            for batch in assembler.add(block):
                # A member of an ensemble may be further on than the others.
                if not self._split.is_ensemble or batch.step.next_position > inbox.position:
                    inbox.put(batch)

    def _share_error(self, error: Optional[Exception]) -> Exception:
        mine = error and [isinstance(error, DataError), f"{type(error).__name__}: ", str(error)]
        faults: List[Any] = self._channel.allgather(mine)
        if error is not None:
            return error
        rank, (is_data, kind, text) = next(each for each in enumerate(faults) if each[1])
        if is_data:
            return DataError(text)
        return TrainingError(f"Preprocessing failed on rank {rank}: {kind}{text}")

    def _own_vote(self, inbox: Optional[Inbox]) -> Vote:
        if self._is_quitting:
            return Vote.QUIT
        newest = self._inbox
        if self._split.is_ensemble and newest and newest is not inbox and not newest.is_abandoned:
            return Vote.JOIN
        if inbox is None or inbox.is_abandoned:
            return Vote.NOTHING
        return Vote.PAUSE if inbox.is_full else Vote.BATCHES

    def _is_over(self, votes: Sequence[int]) -> bool:
        """One model cannot go on without a rank, but the rest of an ensemble can."""
        return (all if self._split.is_ensemble else any)(vote == Vote.QUIT for vote in votes)

    def _wait(self, is_ready: Callable[[], bool], seconds: float) -> None:
        if self._computes:
            with self._changed:
                self._changed.wait_for(is_ready, seconds)


def serve_all() -> None:
    """Returns once every pipeline of this process has ended. Raises as soon as one fails."""
    distributors = list(_running)
    # After SIGTERM, the compute ranks need batches until they have agreed where to stop.
    with leaving.noting_sigterm():
        while distributors:
            distributor = distributors.pop(0)
            if not distributor.has_ended.wait(0.2):
                distributors.append(distributor)
            elif distributor._error is not None:
                raise distributor._error


def close_all() -> None:
    for distributor in _running[::-1]:
        distributor.close()
