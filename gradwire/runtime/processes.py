"""Linux calls that keep a process from outliving the one that started it."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
from pathlib import Path
from typing import Callable, Iterator, List, Mapping, Optional, Sequence

from gradwire.text import text_if_any

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def signal_on_parent_death(number: int) -> Callable[[], None]:
    """A `preexec_fn` that has the kernel signal the child when this process dies."""
    prctl = ctypes.CDLL(None).prctl
    parent = os.getpid()

    def arm() -> None:
        prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(number))
        if os.getppid() != parent:
            os._exit(1)

    return arm


def adopt_orphans() -> None:
    """Makes this process the parent of every descendant that loses its own."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def kill_descendants() -> None:
    """Kills and reaps one generation after another. Needs `adopt_orphans`."""
    while True:
        children = _children()
        if not children:
            return
        for child in children:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _children() -> List[int]:
    processes = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [process for process in processes if status_of(process, "PPid") == str(os.getpid())]


def status_of(process: int, field: str) -> str:
    """The first word of a field in the kernel's account. Empty once the process has gone."""
    found = re.search(rf"^{field}:\s*(\S+)", text_if_any(Path(f"/proc/{process}/status")), re.M)
    return found[1] if found else ""


@contextlib.contextmanager
def handling_signals(numbers: Sequence[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Handles signals for a while. A SIGHUP that nohup has turned off stays off."""
    previous = {
        number: signal.signal(number, lambda received, _: handler(received))
        for number in numbers
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, restored in previous.items():
            signal.signal(number, restored)


def has_pending_sigterm(process: int) -> bool:
    """A blocked signal stays pending, where the kernel shows it."""
    pending = int(status_of(process, "ShdPnd") or "0", 16)
    return bool(pending >> (signal.SIGTERM - 1) & 1)


def shell_exit_code(return_code: int) -> int:
    """Turns `Popen`'s negative signal number into the code that a shell would give."""
    return return_code if return_code >= 0 else 128 - return_code


def run_forwarding_signals(
    command: Sequence[str], environ: Optional[Mapping[str, str]] = None
) -> int:
    """Runs one process on this one's terminal, and returns its exit code."""
    process = subprocess.Popen(
        command,
        env=environ,
        preexec_fn=signal_on_parent_death(signal.SIGKILL),
        close_fds=False,  # srun and MPICH hand a rank its connection as an open descriptor.
    )

    def forward(number: int) -> None:
        if number != signal.SIGINT or not _is_in_foreground():
            process.send_signal(number)

    with handling_signals([signal.SIGINT, signal.SIGTERM, signal.SIGHUP], forward):
        return shell_exit_code(process.wait())


def _is_in_foreground() -> bool:
    """Whether Ctrl-C reaches the child straight from the terminal."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
