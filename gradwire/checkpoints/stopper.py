"""How the ranks agree on when to save, and on the step at which SIGTERM stops them.

gradwire's own loop and `RankCheckpointHook` follow this one protocol.
"""

import math
import time
from concurrent.futures import Future
from typing import Callable, List, NamedTuple, Optional, Tuple

import tensorflow.compat.v1 as tf

from gradwire.checkpoints.checkpointer import Checkpointer
from gradwire.checkpoints.writing import Purpose
from gradwire.collectives import messages, stop_vote
from gradwire.collectives.host import allgather_value, in_the_background
from gradwire.collectives.stop_vote import StopVote
from gradwire.graphs import run_bare
from gradwire.runtime import leaving

_PACING = "gradwire_pacing"

Save = Callable[[int, Purpose, bool], object]
"""Writes the checkpoint of a step, for a purpose, and is told whether the loop has ended."""

_SHARE_OF_TIME = 0.018
_SHORTEST_SECONDS, _LONGEST_SECONDS = 2.0, 540.0
_FIRST_LOOK_STEPS, _LOOK_SECONDS = 8, 50.0


class Intervals(NamedTuple):
    """Between checkpoints."""

    steps: int
    seconds: Optional[float] = None
    """None has them come as often as is cheap, and 0 only by steps."""


class _Clock:
    """Rank 0's counts. The ranks look at it together, at steps that they have agreed on before."""

    def __init__(self, checkpointer: Checkpointer, seconds: Optional[float], step: int) -> None:
        self._checkpointer, self._seconds = checkpointer, seconds
        self._first_step, self._started = step, time.monotonic()
        self.saved_at, self.look_seconds = self._started, 0.0
        self.next_look = math.inf if seconds == 0 else step + (1 if seconds else _FIRST_LOOK_STEPS)

    def read(self, step: int) -> Tuple[bool, int]:
        """Whether a checkpoint is due, and the step at which to look again."""
        cheap = (self._checkpointer.cost_seconds + self.look_seconds) / _SHARE_OF_TIME
        interval = self._seconds or min(max(cheap, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        now, taken = time.monotonic(), max(1, step - self._first_step)
        left = self.saved_at + interval - now
        is_due = left <= 0 and not self._checkpointer.is_writing
        wait = min(1.05 * (interval if left <= 0 else left), _LOOK_SECONDS)
        # The pace of a few steps says little about many.
        return is_due, step + min(math.ceil(wait * taken / (now - self._started)), 8 * taken)


class Stopper:
    """A loop calls `start`, then `after_step` until that says to stop, and then `finish`.

    A rank that gets SIGTERM gives notice, which its next step carries to all ranks. They stop after
    that step. A rank that leaves for a reason of its own tells the others through the `vote`.
    """

    def __init__(
        self, checkpointer: Checkpointer, intervals: Intervals, vote: Optional[StopVote]
    ) -> None:
        """Built with the graph. The `vote` is needed only where a rank may leave by itself."""
        self._checkpointer, self._intervals, self._vote = checkpointer, intervals, vote
        self._give_notice = stop_vote.give_notice()
        self._notice_step: Optional[int] = None

    def start(self, session: tf.Session, step: int, is_saved: bool, save: Save) -> None:
        self._session, self._write = session, save
        self._since, self._is_saved = step, is_saved
        self._latest = step if is_saved else -1
        """Of any checkpoint. `_since` leaves out those by the clock."""
        self._clock = _Clock(self._checkpointer, self._intervals.seconds, step)
        messages.take_notice()
        if self._vote:
            self._vote.start(session)

    def after_step(self, step: int, has_heard_notice: bool) -> bool:
        """Saves if that is due. Returns whether to stop."""
        has_heard_notice |= messages.take_notice()
        if self._is_due(step):
            # A rank that need not wait for each step's messages may be ahead of one that has left.
            if self._vote and self._checkpointer.state.may_differ and not self._vote.are_all_here():
                return True
            self._save(step)
            # A stop may have cut the scoring of this step short.
            may_be_scored, group = (
                self._checkpointer.serves >= Purpose.USING,
                self._checkpointer.group,
            )
            is_asked = may_be_scored and any(allgather_value(group, leaving.is_asked_to_stop()))
            if is_asked or self._checkpointer.is_told_to_stop:
                return True
        elif step >= self._clock.next_look and not has_heard_notice:
            started = time.monotonic()
            if self._vote and not self._vote.are_all_here():
                return True
            readings = allgather_value(self._checkpointer.group, self._clock.read(step))
            is_due, self._clock.next_look = readings[0]
            self._clock.look_seconds = time.monotonic() - started
            if is_due:
                self._save(step, Purpose.RECOVERING)
        return has_heard_notice or self._stops_alone(step)

    def finish(self, step: int, is_resizing: bool) -> int:
        """Waits until all ranks have left their loops. Saves, and returns the checkpoint's step."""
        self._checkpointer.await_writing()
        if self._vote:
            self._vote.finish(self._session)
        step = self._final_step(step)
        self._checkpointer.await_writing()
        wanted = Purpose.MOVING if is_resizing else Purpose.USING
        mine = step, Purpose.RESUMING if leaving.is_asked_to_stop() else wanted
        # Ranks that do not wait for each step's messages may have got further than one that left.
        everyone = allgather_value(self._checkpointer.group, mine)
        step, purpose = min(at for at, _ in everyone), min(each for _, each in everyone)
        if step != self._since or not self._is_saved or self._checkpointer.serves < purpose:
            self._save(step, purpose, has_ended=True)
        # A host may be about to go. If the time runs out now, only its part is lost, and no step.
        may_lose_a_part = self._checkpointer.serves < Purpose.MOVING and leaving.may_lose_hosts()
        if purpose is Purpose.RESUMING and may_lose_a_part:
            self._save(step, Purpose.MOVING, has_ended=True)
        self._checkpointer.end(self._session, step)
        return step

    def _final_step(self, step: int) -> int:
        return step

    def _stops_alone(self, step: int) -> bool:
        """Passes SIGTERM on. A rank whose next step carries no notice has nobody to tell."""
        if not leaving.is_asked_to_stop():
            return False
        if self._notice_step is None:
            self._notice_step = step
            run_bare(self._session, self._give_notice)
        is_alone = self._checkpointer.group.size == 1
        has_no_vote = self._vote is not None and not self._vote.is_cast
        if self._checkpointer.state.carries_notice and not is_alone:
            return False
        return is_alone or has_no_vote or step > self._notice_step

    def _is_due(self, step: int) -> bool:
        return step // self._intervals.steps > self._since // self._intervals.steps

    def _save(
        self, step: int, purpose: Purpose = Purpose.RESUMING, has_ended: bool = False
    ) -> None:
        self._write(step, purpose, has_ended)
        self._clock.saved_at, self._latest = time.monotonic(), step
        if purpose is not Purpose.RECOVERING:
            self._since, self._is_saved = step, True


def stopper_for(
    checkpointer: Checkpointer, intervals: Intervals, vote: Optional[StopVote]
) -> Stopper:
    kind = _AsynchronousStopper if checkpointer.state.is_asynchronous else Stopper
    return kind(checkpointer, intervals, vote)


class _Report(NamedTuple):
    step: int
    has_left: bool
    is_asked_to_stop: bool
    is_time_to_save: bool


class _AsynchronousStopper(Stopper):
    """For ranks that are at different steps, as under pair averaging.

    Each keeps a report of its progress on the way to the others, and trains on meanwhile. A round
    ends once the slowest has joined it. All see the same rounds, and draw the same conclusions.
    A checkpoint has the step of the slowest rank, and all resume there.
    """

    _round: Optional["Future[List[_Report]]"] = None

    def after_step(self, step: int, has_heard_notice: bool) -> bool:
        if self._round is None:
            self._round = self._report(step, has_left=False)
        if not self._round.done():
            return False
        is_asked = any(report.is_asked_to_stop for report in self._conclude(step))
        return is_asked or self._checkpointer.is_told_to_stop

    def _final_step(self, step: int) -> int:
        """Takes part in the others' checkpoints until all have left."""
        while True:
            self._round = self._round or self._report(step, has_left=True)
            reports = self._conclude(step)
            if all(report.has_left for report in reports):
                break
        steps = [report.step for report in reports]
        # After the latest checkpoint, even if a rank ran out of data before that.
        return min(max(min(steps), self._latest + 1), max(steps))

    def _report(self, step: int, has_left: bool) -> "Future[List[_Report]]":
        is_time = self._intervals.seconds != 0 and not has_left and self._clock.read(step)[0]
        mine = _Report(step, has_left, leaving.is_asked_to_stop(), is_time)
        return in_the_background(lambda: allgather_value(self._checkpointer.group, mine, _PACING))

    def _conclude(self, step: int) -> List[_Report]:
        assert self._round is not None
        reports = self._round.result()
        self._round = None
        slowest = min((each.step for each in reports if not each.has_left), default=self._since)
        is_due = self._is_due(slowest)
        if is_due or (reports[0].is_time_to_save and slowest > max(self._since, self._latest)):
            now = allgather_value(self._checkpointer.group, step)
            step = min(at for at, each in zip(now, reports) if not each.has_left)
            self._save(step, Purpose.RESUMING if is_due else Purpose.RECOVERING)
        return reports
