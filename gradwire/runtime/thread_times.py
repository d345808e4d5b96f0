"""The CPU time of this process, thread by thread, so that Horovod's spinning can be told apart."""

import contextlib
import functools
import os
import time
from typing import Dict

_IDLE_SECONDS = 0.2


def thread_seconds() -> Dict[int, float]:
    """The CPU time of each living thread, by the kernel's number for it."""
    seconds = {}
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(OSError):  # It has ended meanwhile.
            seconds[thread] = time.clock_gettime(_clock_of(thread))
    return seconds


@functools.lru_cache(maxsize=None)
def horovod_thread() -> int:
    """The thread that is busiest while the process sleeps. Call it first when nothing else runs."""
    before = thread_seconds()
    time.sleep(_IDLE_SECONDS)
    after = thread_seconds()
    return max(after, key=lambda thread: after[thread] - before.get(thread, 0))


def working_seconds() -> float:
    """The CPU time of all threads, ended ones included, except Horovod's."""
    return time.process_time() - time.clock_gettime(_clock_of(horovod_thread()))


def _clock_of(thread: int) -> int:
    """Linux's clock id for one thread's CPU time, as `pthread_getcpuclockid` makes it."""
    return (~thread << 3) | 6
