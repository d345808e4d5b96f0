"""A rank's side of leaving a job in good order: after SIGTERM, or to start again at another size.

The launcher hears of it through `report`:

    stoppable   `is_stoppable`: whether this rank now answers SIGTERM with a checkpoint
    saved       a checkpoint is complete
    notice      this rank has got such a SIGTERM
    stopped     `step`: the ranks have saved that step after a SIGTERM, and now exit
    resize      `ranks`, `checkpoint`: once all ranks have exited with 0, start that many
"""

import contextlib
import os
import signal
import sys
import threading
from types import FrameType
from typing import Iterator, NoReturn, Optional

from gradwire.errors import tell
from gradwire.runtime.failure import has_launcher, report

STOPPED_EXIT_CODE = 128 + signal.SIGTERM

# The `checkpoint` of the latest resize, under KungFu's name for it.
INIT_CHECKPOINT = "KUNGFU_INIT_CKPT"

# Set by the launcher: the most ranks that it can start. On one host there is no limit, and it is 0.
MOST_RANKS = "GRADWIRE_MOST_RANKS"

# Set by the launcher under --min-hosts.
MIN_HOSTS = "GRADWIRE_MIN_HOSTS"

# Set by the launcher for a start that is not its first: why the one before has ended.
RESTART_CAUSE = "GRADWIRE_RESTART_CAUSE"


class _StopRequest:
    is_asked_to_stop = False
    next_size: Optional[int] = None


def is_asked_to_stop() -> bool:
    return _StopRequest.is_asked_to_stop


def may_lose_hosts() -> bool:
    return MIN_HOSTS in os.environ


def next_size() -> Optional[int]:
    return _StopRequest.next_size


@contextlib.contextmanager
def noting_sigterm() -> Iterator[None]:
    """Makes SIGTERM set a flag. A handler of the user's own still runs."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: Optional[FrameType]) -> None:
        _StopRequest.is_asked_to_stop = True
        report(kind="notice")
        if callable(previous):
            previous(number, frame)

    previous = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, note)
    report(kind="stoppable", is_stoppable=True)
    try:
        yield
    finally:
        if not _StopRequest.is_asked_to_stop:
            report(kind="stoppable", is_stoppable=False)
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def exit_after_stop(step: Optional[int], speaks: bool) -> NoReturn:
    """Ends the program. `step` is the one saved, if this rank knows it."""
    if report(kind="stopped", step=step):
        sys.exit(0)  # So that MPI ends in order. The launcher gives the job its code.
    if speaks:
        tell(f"gradwire: stopped by SIGTERM; step {step} is saved.")
    sys.stdout.flush()
    os._exit(STOPPED_EXIT_CODE)


def most_ranks() -> Optional[int]:
    """None if the job was not started by gradwire's launcher, and so cannot be resized."""
    if not has_launcher() or MOST_RANKS not in os.environ:
        return None
    return int(os.environ[MOST_RANKS]) or sys.maxsize


def ask_for_size(ranks: int, checkpoint: str) -> None:
    _StopRequest.next_size = ranks
    report(kind="resize", ranks=ranks, checkpoint=checkpoint)
