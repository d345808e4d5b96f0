"""What a rank is doing, as the kernel tells it. The rank itself takes no part, and pays nothing."""

import contextlib
import os
import time
from typing import Dict, Tuple

from gradwire.runtime.processes import status_of

BUSY, IDLE, STOPPED, STUCK = "busy", "idle", "stopped", "stuck"

# A thread that only wakes to look at a clock stays below this share of a core. A download doesn't.
_ACTIVE_SHARE = 0.002

_HALTED = {"T": STOPPED, "D": STUCK}

# The seconds for which each thread has run, by its process and its own number.
_Times = Dict[Tuple[int, int], float]


class ProcessWatch:
    def __init__(self, process: int) -> None:
        self._process = process
        self._times: _Times = {}
        self._looked = time.monotonic()

    def look(self) -> str:
        """The rank's state since the last look. In doubt, it is busy."""
        before, since = self._times, self._looked
        self._times, self._looked = _run_times(self._process), time.monotonic()
        main = (self._process, self._process)
        state = status_of(self._process, "State")
        if state in _HALTED and self._times.get(main) == before.get(main):
            return _HALTED[state]
        least = _ACTIVE_SHARE * (self._looked - since)
        active = [key for key, total in self._times.items() if total - before.get(key, 0) > least]
        # "t" is a debugger's halt.
        if state in ("R", "t") or not self._times.get(main) or main in active:
            return BUSY
        # One thread is Horovod's, which never rests.
        is_only_horovod = len(active) <= 1 and all(key[0] == self._process for key in active)
        return IDLE if is_only_horovod else BUSY


def _run_times(process: int) -> _Times:
    """Covers the process and its descendants."""
    times: _Times = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{process}/task"):
            folder = f"/proc/{process}/task/{thread}"
            with contextlib.suppress(OSError, IndexError):  # It has ended meanwhile.
                times[process, int(thread)] = int(_read(f"{folder}/schedstat").split()[0]) / 1e9
                for child in _read(f"{folder}/children").split():
                    times.update(_run_times(int(child)))
    return times


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(1 << 16)
