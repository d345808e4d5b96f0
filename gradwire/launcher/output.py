"""Merges the ranks' output, so that lines stay whole and a progress bar still moves."""

import os
import re
import select
import time
from typing import Callable, Dict, Set, Tuple

# How long the start of a line waits for its end. A prompt never gets one.
_PATIENCE_SECONDS = 0.5

# Lines of TensorFlow's C++ log that echo another rank's failure, or that say why a GPU build found
# no GPU, which is news only on a host that has one. A log level would hide real errors too.
_LOG_LINE = rb"(?m)^\d{4}-\d\d-\d\d [\d:.]+: [WE] tensorflow/.*(%s).*\n"
_ECHO = re.compile(_LOG_LINE % rb"Horovod has been shut down")
_NO_GPU = re.compile(_LOG_LINE % rb"Could not load dynamic library 'libcu|failed call to cuInit")


class Output:
    """Writes to this process's streams 1 and 2."""

    def __init__(self) -> None:
        self.is_broken = False
        self.ranks_with_gpus: Set[int] = set()
        self._held: Dict[Tuple[int, int], Tuple[bytes, float]] = {}
        self._mid_line: Set[int] = set()

    def add(self, rank: int, stream: int, data: bytes, sift: Callable[[int, bytes], bytes]) -> None:
        """`sift` takes the rank and whole lines of its stream 2, and returns those to show."""
        held, since = self._held.pop((rank, stream), (b"", time.monotonic()))
        lines, newline, rest = (held + data).rpartition(b"\n")
        if newline:
            lines += newline
            if stream == 2:
                lines = lines if rank in self.ranks_with_gpus else _NO_GPU.sub(b"", lines)
                lines = sift(rank, _ECHO.sub(b"", lines))
            self._write(stream, lines)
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
