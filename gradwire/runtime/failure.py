"""Ends a failed rank at once, and says why.

Python's usual way out waits for other threads and for MPI, while the other ranks wait for this
one. So a failed rank reports its cause and exits with no clean-up. Under gradwire's launcher the
report goes down a pipe and only the job's first cause is shown. Elsewhere the rank prints it.
"""

import contextlib
import errno
import json
import os
import signal
import sys
import time
import traceback
from types import TracebackType
from typing import NamedTuple, NoReturn, Optional, Type

from gradwire.errors import GradwireError
from gradwire.files import StorageError
from gradwire.runtime.placement import find_placement

# "<the rank's parent>:<descriptor>". The first part keeps a rank's own children off the pipe.
REPORT_PIPE = "GRADWIRE_REPORT_PIPE"

# What the other ranks raise once one has gone.
_ECHOES = ("Horovod has been shut down", "Connection closed by peer")

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)

# Long enough for mpirun to end this rank after another has failed.
_DEFER_SECONDS = 3.0


class Failure(NamedTuple):
    """Why a rank ended. `would_repeat` if starting the job again cannot help."""

    cause: str
    exit_code: int
    traceback: str = ""
    is_echo: bool = False
    would_repeat: bool = False
    is_from_outside: bool = False
    """Whether it was killed, froze or vanished, as opposed to an error in its program."""

    def describe(self, rank: Optional[int]) -> str:
        """The text for the user, whose last line names the cause and the rank."""
        where = "" if rank is None else f" on rank {rank}"
        return f"{self.traceback}gradwire: error{where}: {self.cause}\n"


def failure_from(error: BaseException) -> Failure:
    if isinstance(error, GradwireError):
        may_pass = isinstance(error, StorageError) and error.may_pass
        return Failure(str(error), error.exit_code, would_repeat=not may_pass)
    if isinstance(error, KeyboardInterrupt):
        return Failure("interrupted", 128 + signal.SIGINT)
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return Failure(f"exited with code {error.code}", error.code % 256 or 1)
        return Failure(str(error.code), 1)
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    message = str(error)
    return Failure(
        cause=": ".join(filter(None, [type(error).__name__, _headline(message)])),
        exit_code=1,
        traceback=text,
        is_echo=any(echo in message for echo in _ECHOES),
        would_repeat=any(os.strerror(number) in message for number in _DISK_IS_FULL),
    )


def _headline(message: str) -> str:
    """The line that says what happened. TensorFlow wraps it in counts and stack traces."""
    lines = (line.strip() for line in message.splitlines())
    return next((line for line in lines if line and "root error(s) found" not in line), "")


def has_launcher() -> bool:
    """Whether gradwire's launcher started this very process, and not just an ancestor of it."""
    return os.environ.get(REPORT_PIPE, "").partition(":")[0] == str(os.getppid())


def report(**message: object) -> bool:
    """Sends a message to the launcher. False if this rank has none to talk to."""
    if not has_launcher():
        return False
    descriptor = os.environ[REPORT_PIPE].partition(":")[2]
    try:
        with open(int(descriptor), "w", closefd=False) as pipe:
            pipe.write(json.dumps(message) + "\n")
    except OSError:
        return False
    return True


def end_rank(error: BaseException, trace: Optional[str] = None) -> NoReturn:
    """Reports `error` and exits without waiting for threads, exit handlers or MPI.

    `trace` is shown in place of its traceback.
    """
    exit_code = 1
    try:
        failure = failure_from(error)
        if trace is not None:
            failure = failure._replace(traceback=trace)
        exit_code = failure.exit_code
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if not report(kind="failed", failure=failure):
            _print_failure(failure, likely_shared=isinstance(error, GradwireError))
    finally:
        os._exit(exit_code)


def _print_failure(failure: Failure, likely_shared: bool) -> None:
    placement = find_placement()
    rank = placement.rank if placement else None
    if failure.is_echo or (likely_shared and rank):
        # Let the first cause, or rank 0's copy of this message, be the one that ends the job.
        time.sleep(_DEFER_SECONDS)
    os.write(2, failure.describe(rank).encode("utf-8", "backslashreplace"))


def install_exception_hook() -> None:
    """Makes an uncaught exception end the rank, after any hook that the user has installed."""
    previous = sys.excepthook

    def hook(
        kind: Type[BaseException], error: BaseException, trace: Optional[TracebackType]
    ) -> None:
        try:
            if previous is not sys.__excepthook__:
                previous(kind, error, trace)
        finally:
            end_rank(error)

    sys.excepthook = hook
