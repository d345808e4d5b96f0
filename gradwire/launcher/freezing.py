"""Tells a frozen rank from a slow one, by the agents' beats and Horovod's stall warnings."""

import time
from typing import Dict, List, Optional, Set, Tuple

from gradwire.launcher import process_state
from gradwire.launcher.stalls import StallLog
from gradwire.runtime.failure import Failure

_LEAST_START_SECONDS = 30.0
_FRESH_SECONDS = 1.0

# A longer gap between two looks means that the launcher was suspended, or held up by its output.
_LONGEST_TICK_SECONDS = 0.3

_CAUSES = {
    process_state.STOPPED: "its process has been stopped by a signal, such as SIGSTOP,",
    process_state.STUCK: (
        "its process has been stuck in the kernel, as on a dead disk or file server,"
    ),
}


def beat_seconds(timeout: float) -> float:
    """How often agents report. 0 is never."""
    return min(1.0, max(0.2, timeout / 4)) if timeout else 0


class FreezeWatch:
    """Counts only the time for which the launcher was awake, so a suspended job is not frozen.

    Args:
        timeout: for a rank that cannot run, or whose agent is silent. 0 turns the watch off.
        idle_timeout: for a job in which no rank works, while some wait for another.
        stall_check: the seconds between Horovod's warnings if we have set them, or else None.
    """

    def __init__(
        self, ranks: int, timeout: float, idle_timeout: float, stall_check: Optional[int]
    ) -> None:
        self._timeout = timeout
        self._idle_timeout = idle_timeout
        self._stalls = StallLog(stall_check)
        self._awake = 0.0
        self._ticked = time.monotonic()
        self._live = set(range(ranks))
        self._heard: Dict[int, float] = {}
        self._states: Dict[int, Tuple[str, float]] = {}

    def hear(self, rank: int, state: Optional[str]) -> None:
        """Any message is a sign of the agent's life. A beat also has the rank's state."""
        self._heard[rank] = self._awake
        if state == process_state.BUSY and rank in self._live:
            self._stalls.forget()
        if state and state != self._states.get(rank, ("", 0))[0]:
            self._states[rank] = (state, self._awake)

    def sift(self, rank: int, lines: bytes) -> bytes:
        """Reads Horovod's stall warnings in a rank's log, and leaves out the early ones."""
        return self._stalls.sift(rank, lines, self._awake)

    def silent_for(self, seconds: float) -> List[int]:
        return [rank for rank in self._live if self._awake - self._heard.get(rank, 0) > seconds]

    def find(self, ended: Set[int]) -> Optional[Tuple[int, Failure]]:
        """The rank that has frozen, if one has. Call it several times a second."""
        now = time.monotonic()
        self._awake += min(now - self._ticked, _LONGEST_TICK_SECONDS)
        self._ticked = now
        self._live -= ended
        if not self._timeout:
            return None
        for rank in sorted(self._live):
            failure = self._examine(rank)
            if failure:
                return rank, failure
        return self._find_hung()

    def _examine(self, rank: int) -> Optional[Failure]:
        if rank not in self._heard:
            limit = max(self._timeout, _LEAST_START_SECONDS)
            cause = "mpirun, which first waits for every host, has not started it"
            return _frozen(cause, limit) if self._awake > limit else None
        if self._awake - self._heard[rank] > self._timeout + beat_seconds(self._timeout):
            return _frozen("its agent or its host has been silent", self._timeout)
        for state, cause in _CAUSES.items():
            if self._has_been(rank, state, self._timeout):
                return _frozen(cause, self._timeout)
        return None

    def _has_been(self, rank: int, state: str, seconds: float) -> bool:
        current, since = self._states.get(rank, ("", 0))
        return current == state and self._heard[rank] - since >= seconds

    def _find_hung(self) -> Optional[Tuple[int, Failure]]:
        seconds = self._idle_timeout
        # While any rank works, the others may be waiting for it, directly or through a third.
        if not all(self._has_been(rank, process_state.IDLE, seconds) for rank in self._live):
            return None
        absence = self._stalls.most_missed()
        # Horovod repeats its warning for as long as the wait lasts, and an old one proves nothing.
        if absence is None or self._awake - self._stalls.last_warning > _FRESH_SECONDS:
            return None
        reporter, rank, name = absence
        if reporter:
            cause = f"it has waited in {name} for rank {rank} of its process set, with all idle,"
            return reporter, _frozen(cause, seconds)
        return rank, _frozen(f"others wait for it in {name}, and it has been idle", seconds)


def _frozen(cause: str, seconds: float) -> Failure:
    return Failure(f"frozen: {cause} for {seconds:g} s (--freeze-timeout)", 1, is_from_outside=True)
