"""Tells a frozen rank from a slow one, by the keepers' beats and Horovod's stall warnings."""

import re
import time
from typing import Dict, List, Optional, Set, Tuple

from gradwire.launcher import vitals
from gradwire.runtime.failure import Failure

STALL_CHECK = "HOROVOD_STALL_CHECK_TIME_SECONDS"

_HOROVODS_STALL_SECONDS = 60
_LEAST_START_SECONDS = 30.0

# A longer gap between two looks means that the launcher was suspended, or held up by its output.
_LONGEST_TICK_SECONDS = 0.3

_STALL = re.compile(
    rb"^\[[^\n]*One or more tensors were submitted[^\n]*\nMissing ranks:\n((?:\d+!?: \[.*\n)+)",
    re.MULTILINE,
)

_CAUSES = {
    vitals.STOPPED: "its process has been stopped by a signal, such as SIGSTOP,",
    vitals.STUCK: "its process has been stuck in the kernel, as on a dead disk or file server,",
}


def beat_seconds(timeout: float) -> float:
    """How often keepers report. 0 is never."""
    return min(1.0, max(0.2, timeout / 4)) if timeout else 0


def stall_check_seconds(timeout: float) -> int:
    """Horovod needs up to three of its checks to name a missing rank."""
    return max(1, min(15, int(timeout / 4)))


class FreezeWatch:
    """Counts only the time for which the launcher was awake, so a suspended job is not frozen.

    Args:
        timeout: for a rank that cannot run, or whose keeper is silent. 0 turns the watch off.
        idle_timeout: for a job in which no rank works, while some wait for another.
        stall_check: the seconds between Horovod's warnings if we have set them, or else None.
    """

    def __init__(
        self, ranks: int, timeout: float, idle_timeout: float, stall_check: Optional[int]
    ) -> None:
        self._timeout = timeout
        self._idle_timeout = idle_timeout
        self._stall_check = stall_check
        self._awake = 0.0
        self._ticked = time.monotonic()
        self._live = set(range(ranks))
        self._heard: Dict[int, float] = {}
        self._states: Dict[int, Tuple[str, float]] = {}
        self._stall: Optional[Tuple[int, Failure]] = None
        self._last_warning = float("-inf")
        self._quiet_since = 0.0

    def hear(self, rank: int, state: Optional[str]) -> None:
        """Any message is a sign of the keeper's life. A beat also has the rank's state."""
        self._heard[rank] = self._awake
        if state and state != self._states.get(rank, ("", 0))[0]:
            self._states[rank] = (state, self._awake)

    def sift(self, rank: int, text: bytes) -> bytes:
        """Reads Horovod's stall warnings in a rank's log, and leaves out the early ones."""
        if not self._timeout or b"Missing ranks:" not in text:
            return text
        return _STALL.sub(lambda found: found[0] * self._note_stall(rank, found[1]), text)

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
        return self._stall

    def _examine(self, rank: int) -> Optional[Failure]:
        if rank not in self._heard:
            limit = max(self._timeout, _LEAST_START_SECONDS)
            return _frozen("mpirun has not started it", limit) if self._awake > limit else None
        if self._awake - self._heard[rank] > self._timeout + beat_seconds(self._timeout):
            return _frozen("its keeper or its host has been silent", self._timeout)
        for state, cause in _CAUSES.items():
            if self._has_been(rank, state, self._timeout):
                return _frozen(cause, self._timeout)
        return None

    def _has_been(self, rank: int, state: str, seconds: float) -> bool:
        current, since = self._states.get(rank, ("", 0))
        return current == state and self._heard[rank] - since >= seconds

    def _note_stall(self, reporter: int, listing: bytes) -> bool:
        """Returns whether Horovod, left to itself, would have given this warning."""
        # While any rank works, the others may be waiting for it, directly or through a third.
        if all(self._has_been(rank, vitals.IDLE, self._idle_timeout) for rank in self._live):
            self._stall = _blame(reporter, listing, self._idle_timeout)
        if self._stall_check is None:
            return True
        if self._awake - self._last_warning > 2 * self._stall_check:
            self._quiet_since = self._awake - self._stall_check
        self._last_warning = self._awake
        is_due = self._awake - self._quiet_since >= _HOROVODS_STALL_SECONDS
        if is_due:
            self._quiet_since = self._awake
        return is_due


def _blame(reporter: int, listing: bytes, seconds: float) -> Tuple[int, Failure]:
    missing: List[Tuple[str, str]] = re.findall(
        r"^(\d+)!?: \[([^,\]]*)", listing.decode(errors="replace"), re.MULTILINE
    )
    # The rank that the most collectives lack: the others may only be waiting for it.
    counts = [line.count(b",") for line in listing.splitlines()]
    rank, name = missing[counts.index(max(counts))]
    if reporter:
        # Horovod numbers ranks within a process set, and the set's first rank gives the warning.
        cause = f"it has waited in {name} for rank {rank} of its process set, with all ranks idle,"
        return reporter, _frozen(cause, seconds)
    return int(rank), _frozen(f"others wait for it in {name}, and it has been idle", seconds)


def _frozen(cause: str, seconds: float) -> Failure:
    return Failure(f"frozen: {cause} for {seconds:g} s (--freeze-timeout)", 1)
