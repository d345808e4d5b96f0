"""How agents find their launcher, and how each side knows that the other belongs to the job.

On one host they meet at an abstract socket, which leaves no file behind. Across hosts they meet
over TCP, and prove to each other that they know the job's secret, without sending it:

    launcher -> agent   a nonce
    agent -> launcher   a nonce, and the agent's proof over both
    launcher -> agent   the launcher's proof over both
"""

import hmac
import json
import os
import selectors
import socket
import struct
from typing import Dict, Optional, Sequence, Tuple

from gradwire.errors import SetupError

# mpirun hands every OMPI_ variable to remote ranks, and puts only OMPI_MCA_ ones on command lines.
INVITATION = "OMPI_GRADWIRE_LAUNCHER"

_TOKEN_BYTES = 32  # Of a nonce, and of a proof.
_CONNECT_SECONDS = 4.0
_ANSWER_SECONDS = 20.0
_MOST_STRANGERS = 256


class Listener:
    """The launcher's end. Its sockets are in `selector` with this object as their data.

    Args:
        addresses: this host's, for agents to try in turn. Empty if all are on this host.
    """

    def __init__(self, selector: selectors.BaseSelector, addresses: Sequence[str]) -> None:
        self._selector = selector
        self._secret = os.urandom(_TOKEN_BYTES)
        self._strangers: Dict[socket.socket, Tuple[bytes, bytes]] = {}
        self._socket = socket.socket(socket.AF_INET if addresses else socket.AF_UNIX)
        if addresses:
            self._socket.bind((addresses[0] if len(addresses) == 1 else "", 0))
            port, secret = self._socket.getsockname()[1], self._secret.hex()
            self.invitation = json.dumps({"addresses": addresses, "port": port, "secret": secret})
        else:
            name = f"gradwire-{os.urandom(8).hex()}"
            self._socket.bind("\0" + name)
            self.invitation = json.dumps({"name": name})
        self._socket.listen(socket.SOMAXCONN)
        selector.register(self._socket, selectors.EVENT_READ, self)

    def admit(self, ready: object) -> Optional[socket.socket]:
        """Serves a socket that is ready. Returns a connection once it is known to be an agent's."""
        if ready is self._socket:
            return self._accept()
        if isinstance(ready, socket.socket) and ready in self._strangers:
            return self._examine(ready)
        return None

    def close(self) -> None:
        for connection in [self._socket, *self._strangers]:
            self._forget(connection).close()

    def _accept(self) -> Optional[socket.socket]:
        connection, _ = self._socket.accept()
        if connection.family == socket.AF_UNIX:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            # An abstract socket has no file permissions to keep other users out.
            if struct.unpack("iII", credentials)[1] == os.geteuid():
                return connection
            connection.close()
            return None
        if len(self._strangers) >= _MOST_STRANGERS:
            self._forget(next(iter(self._strangers))).close()
        nonce = os.urandom(_TOKEN_BYTES)
        self._strangers[connection] = (nonce, b"")
        self._selector.register(connection, selectors.EVENT_READ, self)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(nonce)
        except OSError:
            self._forget(connection).close()
        return None

    def _examine(self, connection: socket.socket) -> Optional[socket.socket]:
        nonce, answer = self._strangers[connection]
        try:
            more = connection.recv(2 * _TOKEN_BYTES - len(answer))
            answer += more
            if more and len(answer) < 2 * _TOKEN_BYTES:
                self._strangers[connection] = (nonce, answer)
                return None
            nonces, proof = nonce + answer[:_TOKEN_BYTES], answer[_TOKEN_BYTES:]
            if hmac.compare_digest(proof, _proof(self._secret, b"agent", nonces)):
                connection.sendall(_proof(self._secret, b"launcher", nonces))
                return self._forget(connection)
        except OSError:
            pass
        self._forget(connection).close()
        return None

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._strangers.pop(connection, None)
        self._selector.unregister(connection)
        return connection


def connect(invitation: str) -> socket.socket:
    """The agent's end."""
    place = json.loads(invitation)
    if "name" in place:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect("\0" + place["name"])
        return connection
    faults = []
    for address in place["addresses"]:
        try:
            return _introduce((address, place["port"]), bytes.fromhex(place["secret"]))
        except OSError as error:
            faults.append(f"{address}:{place['port']} ({error.strerror or error})")
    raise SetupError(
        f"{socket.gethostname()} cannot reach the launcher at {', '.join(faults)}. "
        "Name the hosts' common network with --interface, and check the firewall."
    )


def _introduce(address: Tuple[str, int], secret: bytes) -> socket.socket:
    with socket.create_connection(address, _CONNECT_SECONDS) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_ANSWER_SECONDS)
        own = os.urandom(_TOKEN_BYTES)
        nonces = _read_token(connection) + own
        connection.sendall(own + _proof(secret, b"agent", nonces))
        if not hmac.compare_digest(_read_token(connection), _proof(secret, b"launcher", nonces)):
            raise ConnectionError("another program answers")
        connection.settimeout(None)
        return connection.dup()


def _read_token(connection: socket.socket) -> bytes:
    token = b""
    while len(token) < _TOKEN_BYTES:
        more = connection.recv(_TOKEN_BYTES - len(token))
        if not more:
            raise ConnectionError("it hung up")
        token += more
    return token


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.new(secret, role + nonces, "sha256").digest()
