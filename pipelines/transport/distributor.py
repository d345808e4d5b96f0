"""The one thread on each rank that drives a pipeline's collectives, for as long as the job lasts.

Every round comes with a vote, in which each compute rank says what it needs. So all ranks start and
stop after the same round, and none is left inside a collective. While there is nothing to move they
still vote now and then, which keeps Horovod from reporting a stall.
"""

import atexit
import collections
import contextlib
import enum
import itertools
import threading
import time
from pathlib import Path
from typing import Callable, Counter, Iterator, List, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group, collective_name
from gradwire.collectives.host import HostChannel
from gradwire.errors import TrainingError, UsageError
from gradwire.pipelines.io.events import EventFile
from gradwire.pipelines.transport.parcels import Carrier
from gradwire.pipelines.transport.shares import POLL_SECONDS, Shares
from gradwire.pipelines.transport.stream import Batch, Input, Route, Stopped
from gradwire.runtime import leaving

# A round takes about a millisecond of each rank's time. The first ones come sooner, for the start.
ROUND_SECONDS, _FIRST_ROUNDS = 0.04, 20
_PAUSE_SECONDS = 1.0
# A process's first session fixes its thread counts, so the user's gets time to be the first.
_FIRST_PAUSE_SECONDS = 40.0
# How often a member of an ensemble asks before the stream starts without those that do not.
_PATIENT_VOTES = 4
_SHUT_DOWN = ("Horovod has been shut down", "Horovod has not been initialized")

_QUEUE_NAMES = {"multi_bcast": "to_bcast", "scatter": "to_scatter"}
_QUEUED_PARCELS, _SUMMARY_SECONDS = 4, 10.0

# By the size of the group, since preprocessors take no part in the compute ranks' own pipelines.
_made: Counter[int] = collections.Counter()
_running: List["Distributor"] = []


class _Restart(Exception):
    """The stream starts again, for a member of an ensemble that has come late."""


class Inbox:
    """A session's request for batches."""

    def __init__(self, position: int) -> None:
        self.position = position
        """Where its next batch starts."""
        self.shares: Optional[Shares] = None
        """The stream that has begun to serve it."""
        self.is_abandoned = False


class Vote(enum.IntEnum):
    NOTHING = 0
    BATCHES = 1
    QUIT = 2
    JOIN = 3
    """A member of an ensemble has opened a session that the running stream does not serve."""


class Distributor:
    """Every rank of `group` makes one for each pipeline, in the same order."""

    def __init__(
        self,
        input: Input,
        route: Route,
        group: Group,
        transfer_bytes: Optional[int],
        log_dir: Optional[Path],
    ) -> None:
        self._input, self._route, self._split, self._group = input, route, route.split, group
        self._computes = group.rank < self._split.compute_ranks
        self._log_dir = log_dir if group.rank >= self._split.first_preprocessor else None
        _made[group.size] += 1
        self._name = collective_name(f"pipeline {_made[group.size]} of {group.size}")
        self._carrier = Carrier(route.split, group, self._name, transfer_bytes)
        self._transfer_bytes = transfer_bytes
        self._changed = threading.Condition()
        self._inbox: Optional[Inbox] = None
        self._is_quitting = False
        self._error: Optional[BaseException] = None
        self.has_ended = threading.Event()
        threading.Thread(target=self._main, name=self._name, daemon=True).start()
        _running.append(self)
        atexit.register(self.close)  # Handlers run last first, so before Horovod's.

    def batches(self, position: int, stopped: Stopped) -> Iterator[Batch]:
        """This compute rank's batches. One model's start to come once all its ranks have asked."""
        with self._changed:
            if self._inbox is not None and not self._inbox.is_abandoned:
                raise UsageError(
                    "Two sessions are reading one Pipeline. Close the first, or make another "
                    "Pipeline for the second."
                )
            inbox = self._inbox = Inbox(position)
            self._changed.notify_all()
        try:
            while not stopped():
                with self._changed:
                    self._changed.wait_for(lambda: inbox.shares, POLL_SECONDS)
                    shares, inbox.shares = inbox.shares, None
                if shares is None and self.has_ended.is_set():
                    raise self._reason_for_ending()
                if shares is not None:
                    with contextlib.suppress(_Restart):
                        yield from self._unseen(shares.batches(stopped), inbox)
                        return
        finally:
            with self._changed:
                inbox.is_abandoned = True
                self._changed.notify_all()

    def _unseen(self, batches: Iterator[Batch], inbox: Inbox) -> Iterator[Batch]:
        """A member of an ensemble may be further on than the others."""
        for batch in batches:
            if not self._split.is_ensemble or batch.next_position > inbox.position:
                inbox.position = batch.next_position
                yield batch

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
            self._channel = HostChannel(self._group, self._name)
            self._require_same_pipeline()
            self._serve_sessions()
        except BaseException as error:
            self._fail(error)
        self.has_ended.set()

    def _fail(self, error: BaseException) -> None:
        if not any(text in str(error) for text in _SHUT_DOWN):
            self._error = error

    def _reason_for_ending(self) -> BaseException:
        return self._error or TrainingError(
            "The input pipeline has ended, because another compute rank has left the job."
        )

    def _require_same_pipeline(self) -> None:
        mine = {**self._input.terms, **self._split._asdict(), "block size": self._transfer_bytes}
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
            asked = [at for vote, at in zip(votes, positions) if vote == Vote.BATCHES]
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
        shares = Shares(self._input, position, self._route, self._group.rank, self._changed)
        if inbox is not None:
            with self._changed:
                inbox.shares = shares
                self._changed.notify_all()
        is_over = True
        try:
            is_over = self._play_rounds(inbox, shares)
        except BaseException as error:
            self._fail(error)
        shares.close(self._reason_for_ending() if is_over else _Restart())
        return is_over

    def _play_rounds(self, inbox: Optional[Inbox], shares: Shares) -> bool:
        def is_wanted() -> bool:
            return self._own_vote(inbox) != Vote.BATCHES or not shares.is_resting()

        with contextlib.ExitStack() as stack:
            events = self._log_dir and EventFile(self._log_dir)
            if events:
                stack.callback(events.close)
            logged_at = 0.0
            for number in itertools.count():
                if events and time.monotonic() > logged_at + _SUMMARY_SECONDS:
                    logged_at = time.monotonic()
                    events.add(number, summary=self._fullness(shares))
                self._wait(is_wanted, _PAUSE_SECONDS)
                vote = self._own_vote(inbox)
                mine = vote, shares.ballot(vote == Vote.BATCHES)
                votes, ballots = zip(*self._channel.allgather(mine))
                due = time.monotonic() + ROUND_SECONDS * min(1, number / _FIRST_ROUNDS)
                votes = votes[: self._split.compute_ranks]
                if self._is_over(votes) or Vote.JOIN in votes or Vote.BATCHES not in votes:
                    break
                shares.play(list(ballots), self._carrier)
                if not any(ballot.has_backlog for ballot in ballots):
                    time.sleep(max(0.0, due - time.monotonic()))
        return self._is_over(votes)

    def _fullness(self, shares: Shares) -> tf.Summary:
        name = _QUEUE_NAMES.get(self._split.arrangement, "to_allgather")
        tag = f"{name}_fraction_of_{_QUEUED_PARCELS}_full"
        fraction = min(1.0, len(shares.outbox) / _QUEUED_PARCELS)
        return tf.Summary(value=[tf.Summary.Value(tag=tag, simple_value=fraction)])

    def _own_vote(self, inbox: Optional[Inbox]) -> Vote:
        if self._is_quitting:
            return Vote.QUIT
        newest = self._inbox
        if self._split.is_ensemble and newest and newest is not inbox and not newest.is_abandoned:
            return Vote.JOIN
        return Vote.NOTHING if inbox is None or inbox.is_abandoned else Vote.BATCHES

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
