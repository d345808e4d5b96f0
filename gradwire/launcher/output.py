"""Merges the ranks' output, so that lines stay whole and a progress bar still moves."""

import os
import re
import select
import time
from typing import Callable, Dict, Set, Tuple

# How long the start of a line waits for its end. A prompt never gets one.
_PATIENCE_SECONDS = 0.5

# Lines of TensorFlow's C++ log that only say that a GPU build found no GPU, or that echo another
# rank's failure. The log level that hides them would hide real errors too.
_NOISE = re.compile(
    rb"^\d{4}-\d\d-\d\d [\d:.]+: [WE] tensorflow/.*"
    rb"(Could not load dynamic library 'libcu|failed call to cuInit|Horovod has been shut down)"
    rb".*\n",
    re.MULTILINE,
)


class Output:
    """Writes to this process's streams 1 and 2."""

    def __init__(self) -> None:
        self.is_broken = False
        self._held: Dict[Tuple[int, int], Tuple[bytes, float]] = {}
        self._mid_line: Set[int] = set()

    def add(self, rank: int, stream: int, data: bytes, sift: Callable[[int, bytes], bytes]) -> None:
        """`sift` takes the rank and whole lines of its stream 2, and returns those to show."""
        held, since = self._held.pop((rank, stream), (b"", time.monotonic()))
        lines, newline, rest = (held + data).rpartition(b"\n")
        if newline:
            lines += newline
            self._write(stream, sift(rank, _NOISE.sub(b"", lines)) if stream == 2 else lines)
            since = time.monotonic()
        if b"\r" in rest:
            self._write(stream, rest)
        elif rest:
            self._held[rank, stream] = (rest, since)

    def flush(self, everything: bool = False) -> None:
        """Writes the unfinished lines that have waited long enough."""
        for (rank, stream), (held, since) in list(self._held.items()):
            if everything or time.monotonic() - since >= _PATIENCE_SECONDS:
                del self._held[rank, stream]
                self._write(stream, held)

    def conclude(self, text: str) -> None:
        """Writes the job's last words to stream 2, on a line of their own."""
        for stream in sorted(self._mid_line):
            self._write(stream, b"\n")
        self._write(2, text.encode("utf-8", "backslashreplace"))

    def _write(self, stream: int, data: bytes) -> None:
        if data.endswith(b"\n"):
            self._mid_line.discard(stream)
        elif data:
            self._mid_line.add(stream)
        while data:
            try:
                data = data[os.write(stream, data) :]
            except BlockingIOError:
                select.select([], [stream], [])
            except OSError:
                self.is_broken = True
                return
