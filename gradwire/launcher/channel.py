"""Messages between the launcher and a keeper: JSON objects, one a line, each with a `kind`.

From the launcher:
    start     `command`: what the rank runs
    signal    `number`: to be sent to the rank
From a keeper:
    hello     `rank`
    output    `stream` (1 or 2) and `text`: bytes, as Latin-1
    joined    the rank has started MPI
    finished  the rank's program has returned, though its process may still be waiting for MPI
    failed    `failure`: the fields of a `Failure`
    terminated  the keeper was sent SIGTERM, and not by mpirun
    ended     `return_code`, as `Popen` gives it; `evicted` if mpirun ended the rank
and what gradwire.runtime.leaving reports.

A closed connection tells a keeper to kill whatever is left of its rank, and to exit.
"""

import json
import socket
from typing import Any, Dict, List, Optional

# Holds the name of the launcher's socket. It is abstract, so a killed launcher leaves no file.
ADDRESS = "GRADWIRE_LAUNCHER"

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
        try:
            self._connection.sendall(json.dumps(message).encode() + b"\n")
        except ConnectionError:
            return

    def receive(self) -> Optional[List[Message]]:
        """Reads once. Returns the messages now whole, or None if the other end has gone."""
        try:
            data = self._connection.recv(1 << 16)
        except ConnectionError:
            return None
        return self._reader.feed(data) if data else None

    def close(self) -> None:
        self._connection.close()
