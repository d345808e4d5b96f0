"""Times whole jobs against each other, on a machine whose speed changes within seconds.

All jobs are started, and each is suspended once it trains. They then have the machine in short
turns. A pause lengthens one step of a turn, which the median does not see.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Dict, List, Mapping, Sequence

from gradwire.errors import GradwireError
from gradwire.runtime.environment import without_defaults

Command = Sequence[object]

_TURN_SECONDS = 0.6


class _Contender:
    """Jobs that run at the same time."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        folder = Path(self._temporary.name)
        self._folders = [folder / str(number) for number in range(len(commands))]
        self._jobs = [
            subprocess.Popen(
                list(map(str, [*command, "--model-dir", own])),
                env=without_defaults(os.environ),
                stdout=subprocess.DEVNULL,
            )
            for command, own in zip(commands, self._folders)
        ]
        while self.is_running and not all(any(own.glob("events.*")) for own in self._folders):
            time.sleep(0.05)
        self._processes = _processes_naming(folder)
        self.signal(signal.SIGSTOP)

    @property
    def is_running(self) -> bool:
        return any(job.poll() is None for job in self._jobs)

    def signal(self, number: int) -> None:
        for process in self._processes if self.is_running else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)

    def step_seconds(self) -> float:
        if any(job.wait() for job in self._jobs):
            raise GradwireError(f"A job has failed: {self._jobs[0].args!r}")
        results = [json.loads((own / "result.json").read_text()) for own in self._folders]
        return float(max(result["step_seconds"] for result in results))


def _processes_naming(folder: Path) -> List[int]:
    """The launchers and the ranks of its jobs."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.fsencode(f"{folder}/") in (process / "cmdline").read_bytes():
                found.append(int(process.name))
    return found


def step_seconds(contenders: Mapping[str, Sequence[Command]]) -> Dict[str, float]:
    """For each, the median step of the slowest of its jobs."""
    with contextlib.ExitStack() as cleanup:
        started = {}
        for name, commands in contenders.items():
            started[name] = _Contender(commands)
            cleanup.callback(started[name].signal, signal.SIGKILL)
        while any(each.is_running for each in started.values()):
            for contender in [each for each in started.values() if each.is_running]:
                contender.signal(signal.SIGCONT)
                time.sleep(_TURN_SECONDS)
                contender.signal(signal.SIGSTOP)
    return {name: each.step_seconds() for name, each in started.items()}
