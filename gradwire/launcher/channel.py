"""Messages between the launcher and an agent: JSON objects, one a line, each with a `kind`.

From the launcher:
    start     `command` and `variables` for the rank; `beat_seconds`; `patience` with a dead link
    signal    `number`: to be sent to the rank
From an agent:
    hello     `rank`
    output    `stream` (1 or 2) and `text`: bytes, as Latin-1
    beat      `state`: what the rank is doing, as `ProcessWatch` sees it
    joined    the rank has started MPI
    finished  the rank's program has returned, though its process may still be waiting for MPI
    failed    `failure`: the fields of a `Failure`
    terminated  the agent was sent SIGTERM, and not by mpirun
    ended     `return_code`, as `Popen` gives it; `evicted` if mpirun ended the rank
and what gradwire.runtime.leaving reports.

A closed connection tells an agent to kill whatever is left of its rank, and to exit.
"""

import contextlib
import json
import socket
import struct
import threading
import time
from typing import Any, Dict, List, Optional

# From struct tcp_info: retransmissions, unanswered probes, and milliseconds since the last ACK.
_TCP_INFO = struct.Struct("2xBB52xI")

Message = Dict[str, Any]


class MessageReader:
    """Cuts a stream of bytes into messages."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> List[Message]:
        *lines, self._partial = (self._partial + data).split(b"\n")
        return [json.loads(line) for line in lines]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = MessageReader()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, **message: Any) -> None:
        """Sends a message. If the other end has gone, the next `receive` says so."""
        with contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Optional[List[Message]]:
        """Reads once. Returns the messages now whole, or None if the other end has gone."""
        try:
            data = self._connection.recv(1 << 16)
        except OSError:
            return None
        return self._reader.feed(data) if data else None

    def give_up_after(self, seconds: float) -> None:
        """Treats the other end as gone once its host has acknowledged nothing for so long.

        TCP_USER_TIMEOUT would also give up on a launcher that is only suspended, and reads nothing.
        """

        def watch() -> None:
            with contextlib.suppress(OSError):
                while not self._is_unanswered(seconds):
                    time.sleep(1)
                self._connection.shutdown(socket.SHUT_RDWR)

        if seconds and self._connection.family == socket.AF_INET:
            threading.Thread(target=watch, daemon=True).start()

    def _is_unanswered(self, seconds: float) -> bool:
        info = self._connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmissions, probes, milliseconds = _TCP_INFO.unpack(info)
        return bool(max(retransmissions, probes) > 1 and milliseconds > 1000 * seconds)

    def close(self) -> None:
        self._connection.close()
