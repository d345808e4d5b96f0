"""Starts mpirun, which starts one agent a rank, and ends it."""

import os
import signal
import subprocess
import tempfile
import time
import weakref
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence

from gradwire.launcher.rendezvous import INVITATION
from gradwire.runtime.environment import apply_defaults
from gradwire.runtime.processes import has_pending_sigterm, signal_on_parent_death

_EXIT_SECONDS = 5.0  # For mpirun to clean up and exit.
_HOPELESS_SECONDS = 1.5  # If it will wait in vain for a host to answer.
_LOOK_SECONDS = 0.25

# mpirun takes this as it does SIGTERM, which is kept from it.
_END = signal.SIGHUP


class Launch(NamedTuple):
    """What stays the same when a job is started again.

    Attributes:
        mpirun, agent, command: the command lines of mpirun, of each agent and of each rank.
        host_file: the text of one, for hosts that mpirun's command line cannot describe.
        most_ranks: 0 if there is no limit.
        addresses: where agents on other hosts find this one. Empty for a job on one host.
        freeze_seconds, idle_seconds, stall_check: as `FreezeWatch` takes them.
        is_script: whether the command is a user's program, and not one of gradwire's.
    """

    mpirun: List[str]
    agent: List[str]
    command: List[str]
    environ: Dict[str, str]
    host_file: str = ""
    most_ranks: int = 0
    addresses: Sequence[str] = ()
    freeze_seconds: float = 0
    idle_seconds: float = 0
    stall_check: Optional[int] = None
    is_script: bool = False

    def setting(self, variables: Mapping[str, str]) -> "Launch":
        """A copy with these variables, which a job started from inside this one won't inherit."""
        environ = {name: value for name, value in self.environ.items() if name not in variables}
        apply_defaults(environ, variables)
        return self._replace(environ=environ)


class Mpirun:
    def __init__(self, launch: Launch, ranks: int, invitation: str) -> None:
        end_with_launcher = signal_on_parent_death(_END)

        def prepare() -> None:
            # A scheduler or a terminal signals every process, and mpirun would kill ranks that are
            # still saving.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
            end_with_launcher()

        self._log = log = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, log.close)
        self._next_look = 0.0
        self._host_file = tempfile.NamedTemporaryFile("w", buffering=1)  # noqa: SIM115
        self._host_file.write(launch.host_file)
        hosts = ["--hostfile", self._host_file.name] if launch.host_file else []
        self._process = subprocess.Popen(
            [*launch.mpirun, *hosts, "-np", str(ranks), *launch.agent],
            env={**launch.environ, INVITATION: invitation},
            stdout=log,
            stderr=log,
            preexec_fn=prepare,
        )

    @property
    def has_gone(self) -> bool:
        return self._process.poll() is not None

    @property
    def return_code(self) -> int:
        return self._process.wait()

    def was_sent_sigterm(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _LOOK_SECONDS
        return has_pending_sigterm(self._process.pid)

    def reap(self, patient: bool, has_lost_a_host: bool) -> None:
        """Waits for mpirun, first of its own accord if `patient`, then with more and more force."""
        seconds = _HOPELESS_SECONDS if has_lost_a_host else _EXIT_SECONDS
        steps = ((seconds if patient else 0, _END), (seconds, signal.SIGKILL))
        for seconds, number in steps:
            try:
                self._process.wait(seconds)
            except subprocess.TimeoutExpired:
                self._process.send_signal(number)
                self._process.send_signal(signal.SIGCONT)  # In case it is stopped.
        self._process.wait()
        self._host_file.close()

    def read_log(self) -> str:
        # Without moving the offset, which mpirun shares.
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")
