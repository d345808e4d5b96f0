"""How the ranks of a training loop agree on when to save, and on where SIGTERM stops them."""

import threading
import time
from concurrent.futures import Future
from typing import Callable, List, NamedTuple, Optional

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.collectives.host import HostChannel
from gradwire.runtime import leaving

# Often enough for a scheduler, and seldom enough to cost short steps nothing.
_POLL_SECONDS = 0.3


class Pacing:
    """A loop calls `start`, then `after_step` until that says to stop, and then `finish`."""

    def __init__(self, save_steps: int, channel: HostChannel) -> None:
        self._save_steps, self._channel = save_steps, channel

    def start(
        self, session: tf.Session, step: int, is_saved: bool, save: Callable[[int], object]
    ) -> None:
        self._session, self._save_step = session, save
        self._since, self._is_saved = step, is_saved

    def after_step(self, step: int) -> bool:
        """Saves if that is due. Returns whether to stop."""
        raise NotImplementedError

    def finish(self, step: int) -> int:
        """Saves the final checkpoint, and returns its step."""
        if step > self._since or not self._is_saved:
            self._save(step)
        return step

    def _is_due(self, step: int) -> bool:
        return step // self._save_steps > self._since // self._save_steps

    def _save(self, step: int) -> None:
        self._save_step(step)
        self._since, self._is_saved = step, True


class LockstepPacing(Pacing):
    """For ranks that take each step together. A poll also settles how many pass until the next."""

    _gap = _steps_left = 1
    _polled_at = 0.0

    def after_step(self, step: int) -> bool:
        if self._is_due(step):
            self._save(step)
            self._steps_left = 1  # A stop that has cut this save's work short must not pass it.
        self._steps_left -= 1
        if self._steps_left:
            return False
        fitting = self._gap * _POLL_SECONDS / (time.monotonic() - self._polled_at)
        mine = leaving.is_asked_to_stop(), max(1, min(int(fitting), 2 * self._gap))
        asked, gaps = zip(*self._channel.allgather(self._session, mine))
        self._gap = self._steps_left = min(gaps)
        self._polled_at = time.monotonic()
        return any(asked)


class _Report(NamedTuple):
    step: int
    has_left: bool
    is_asked_to_stop: bool


class AsynchronousPacing(Pacing):
    """For ranks that are at different steps, as under pair averaging. Built with the graph.

    Each keeps a report of its progress on the way to the others, and trains on meanwhile. A round
    ends once the slowest has joined it. All see the same rounds, and draw the same conclusions.
    A checkpoint has the step of the slowest rank, and all resume there.
    """

    def __init__(self, save_steps: int) -> None:
        super().__init__(save_steps, HostChannel(Group(), "gradwire_pacing"))
        self._round: Optional["Future[List[_Report]]"] = None

    def after_step(self, step: int) -> bool:
        if self._round is None:
            self._round = self._report(step, has_left=False)
        if not self._round.done():
            return False
        return any(report.is_asked_to_stop for report in self._conclude(step))

    def finish(self, step: int) -> int:
        """Takes part in the others' checkpoints until all have left."""
        while True:
            self._round = self._round or self._report(step, has_left=True)
            reports = self._conclude(step)
            if all(report.has_left for report in reports):
                break
        steps = [report.step for report in reports]
        # After the latest checkpoint, even if a rank ran out of data before that.
        return super().finish(min(max(min(steps), self._since + self._is_saved), max(steps)))

    def _report(self, step: int, has_left: bool) -> "Future[List[_Report]]":
        mine = _Report(step, has_left, leaving.is_asked_to_stop())
        future: "Future[List[_Report]]" = Future()

        def gather() -> None:
            try:
                future.set_result(self._channel.allgather(self._session, mine))
            except BaseException as error:
                future.set_exception(error)

        # A pool's thread would keep a failed rank from exiting.
        threading.Thread(target=gather, daemon=True).start()
        return future

    def _conclude(self, step: int) -> List[_Report]:
        assert self._round is not None
        reports = [_Report(*fields) for fields in self._round.result()]
        self._round = None
        slowest = min((each.step for each in reports if not each.has_left), default=self._since)
        if self._is_due(slowest):
            now = self._channel.allgather(self._session, step)
            self._save(min(at for at, each in zip(now, reports) if not each.has_left))
        return reports
