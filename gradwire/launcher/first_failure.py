"""Works out the first cause of a failed job from what the agents report, in order of arrival."""

import contextlib
import signal
from typing import Dict, List, Optional, Set, Tuple

from gradwire.launcher.channel import Message
from gradwire.runtime.failure import Failure
from gradwire.runtime.processes import shell_exit_code

_HINTS: Dict[int, str] = {
    signal.SIGKILL: ", which is also how the kernel ends a process when memory runs out",
    signal.SIGSEGV: " (segmentation fault)",
    signal.SIGILL: " (illegal instruction; TensorFlow 1.15 needs a processor with AVX)",
}

LOST = Failure("ended by mpirun or from outside the job", 1, is_echo=True, is_from_outside=True)
"""Of a rank that was ended together with its agent, which is what mpirun does."""


class Verdict:
    def __init__(self) -> None:
        self.causes: List[Tuple[int, Failure]] = []
        self.echoes: List[Tuple[int, Failure]] = []
        """Of ranks that have failed only because of another, whose own report may yet come."""
        self._finished: List[int] = []
        self._failed: Set[int] = set()

    def record(self, rank: int, message: Message) -> None:
        if message["kind"] == "failed":
            self.fail(rank, Failure(*message["failure"]))
        elif message["kind"] == "finished":
            self._finished.append(rank)
        elif message["kind"] == "ended":
            if message["return_code"] == 0:
                self._finished.append(rank)
            elif message["evicted"]:
                self.fail(rank, LOST)
            else:
                self.fail(rank, _failure_from_exit(message["return_code"]))

    def first_cause(self) -> Optional[Tuple[int, Failure]]:
        """The rank to blame and its failure, or None if no rank has failed."""
        if self.causes:
            return self.causes[0]
        if not self.echoes:
            return None
        waiting = self.echoes[0][0]
        for rank in self._finished:
            if rank not in self._failed:
                cause = (
                    f"left early, with exit code 0, while rank {waiting} still needed it. "
                    "Every rank must call init and run the same collectives."
                )
                return rank, Failure(cause, 1)
        return self.echoes[0]

    def fail(self, rank: int, failure: Failure) -> None:
        if rank not in self._failed:
            self._failed.add(rank)
            (self.echoes if failure.is_echo else self.causes).append((rank, failure))


def _failure_from_exit(return_code: int) -> Failure:
    if return_code > 0:
        return Failure(f"exited with code {return_code}", return_code)
    name = f"signal {-return_code}"
    with contextlib.suppress(ValueError):
        name = signal.Signals(-return_code).name
    cause = f"killed by {name}{_HINTS.get(-return_code, '')}"
    return Failure(cause, shell_exit_code(return_code), is_from_outside=True)
