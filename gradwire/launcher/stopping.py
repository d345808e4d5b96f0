"""What ends a job in good order: a signal to the launcher, or the ranks' own wish to leave."""

import signal
import time
from typing import Dict, Optional, Set, Tuple

from gradwire.launcher.channel import Message

# One Ctrl-C may arrive twice: for the process group, and from a parent that passes it on.
_SAME_SIGNAL_SECONDS = 0.5


class Interruption:
    """The first signal that the launcher was sent."""

    def __init__(self) -> None:
        self.number = 0
        self.is_urgent = False
        self.is_repeated = False
        self._time = 0.0

    def note(self, number: int) -> None:
        if not self.number:
            self.number, self._time = number, time.monotonic()
        # A second SIGTERM is no sign of impatience: one often arrives by several paths.
        if number != signal.SIGTERM:
            self.is_urgent = True
            self.is_repeated = time.monotonic() - self._time > _SAME_SIGNAL_SECONDS

    def describe(self) -> str:
        return f"interrupted by {signal.Signals(self.number).name}"


class Departure:
    """What the ranks have reported through gradwire.runtime.leaving."""

    def __init__(self) -> None:
        self.stoppable: Set[int] = set()
        self.has_stopped = self.has_saved = False
        self.saved_step: Optional[int] = None
        self._wishes: Dict[int, Tuple[int, str]] = {}

    def record(self, rank: int, message: Message) -> None:
        kind = message["kind"]
        if kind == "stoppable" and message["is_stoppable"]:
            self.stoppable.add(rank)
        elif kind == "stoppable":
            self.stoppable.discard(rank)
        elif kind == "saved":
            self.has_saved = True
        elif kind == "stopped":
            self.has_stopped = True
            if message["step"] is not None:
                self.saved_step = message["step"]
        elif kind == "resize":
            self._wishes[rank] = (message["ranks"], str(message["checkpoint"]))

    def resize(self) -> Optional[Tuple[int, str]]:
        """The size and the checkpoint that the lowest rank to ask has asked for."""
        return self._wishes[min(self._wishes)] if self._wishes else None

    def resize_fault(self, most_ranks: int) -> Optional[str]:
        """Why the job cannot be given the size asked for, if it cannot."""
        askers = {size: rank for rank, (size, _) in sorted(self._wishes.items(), reverse=True)}
        if len(askers) > 1:
            wishes = sorted((rank, size) for size, rank in askers.items())
            listed = ", ".join(f"rank {rank} asked for {size}" for rank, size in wishes)
            return f"the ranks disagree on the job's next size: {listed}."
        for size in askers:
            if not isinstance(size, int) or size < 1:
                return f"the job cannot be resized to {size!r} ranks."
            if 0 < most_ranks < size:
                return f"the job cannot grow to {size} ranks: --hosts has {most_ranks} slot(s)."
        return None
