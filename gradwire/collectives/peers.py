"""One model's traffic under pair averaging: publishing it, and getting a peer's in time."""

import hashlib
import time
from typing import Dict, Optional

import numpy as np

from gradwire.collectives.group import Group
from gradwire.collectives.serving import BUSY_SECONDS, Fetch, server_of

# A rank waits for a peer's answer only while it has patience with that peer. Waiting uses it up,
# and it returns slowly, so that all peers together can take only this share of the rank's time.
PATIENCE_SECONDS = 0.5
WAITING_SHARE = 0.1

# Each holds a buffer of the model's size.
_MOST_FETCHES = 4


def choose_peer(seed: int, rank: int, size: int, count: int) -> int:
    """KungFu's draw: any rank alike, and the next one in place of this rank itself."""
    drawn = _hash(f"{seed}/{rank}/{count}") % size
    return (rank + 1) % size if drawn == rank else drawn


class Peers:
    """Ranks that give the same `name` exchange models of `size` bytes."""

    def __init__(self, group: Group, name: str, size: int) -> None:
        self._server, self._key, self._size = server_of(group), _hash(name), size
        self._server.publish(self._key)  # That of an earlier graph is not this model.
        self._counted = self._server.served_bytes(self._key)
        self._fetches: Dict[int, Fetch] = {}
        self._newest: Optional[np.ndarray] = None
        self._received = 0
        self._patience = np.full(group.size, PATIENCE_SECONDS)
        self._recovery, self._recovered_at = WAITING_SHARE / (group.size - 1), time.monotonic()

    def start(self, model: np.ndarray) -> None:
        """Publishes a model that all ranks start from, and waits until they all have."""
        self.publish(model)
        self._server.barrier()
        for fetch in self._fetches.values():
            while not fetch.test():
                time.sleep(BUSY_SECONDS)
        self._fetches, self._newest = {}, None

    def publish(self, model: np.ndarray) -> None:
        self._server.publish(self._key, model)

    def ask(self, peer: int) -> None:
        """Returns at once. A peer that still owes an answer is not asked again."""
        self._take_answers(peer)
        if peer not in self._fetches and len(self._fetches) < _MOST_FETCHES:
            self._fetches[peer] = self._server.fetch(peer, self._key, self._size)

    def collect(self, peer: int) -> Optional[np.ndarray]:
        """The peer's model; if that is late, one that was late for an earlier step; or None."""
        started = time.monotonic()
        self._patience += (started - self._recovered_at) * self._recovery
        np.minimum(self._patience, PATIENCE_SECONDS, out=self._patience)
        self._recovered_at = started
        fetch, deadline = self._fetches.get(peer), started + self._patience[peer]
        while fetch is not None and not fetch.test() and time.monotonic() < deadline:
            time.sleep(BUSY_SECONDS)
            self._patience[peer] = deadline - time.monotonic()
        self._take_answers(peer)
        model, self._newest = self._newest, None
        return model

    def count_bytes(self) -> np.ndarray:
        """Those sent and those received since the last call."""
        served = self._server.served_bytes(self._key)
        counts = np.array([served - self._counted, self._received], np.int64)
        self._counted, self._received = served, 0
        return counts

    def _take_answers(self, preferred: int) -> None:
        for peer in sorted(self._fetches, key=lambda each: each == preferred):
            if self._fetches[peer].test():
                answer = self._fetches.pop(peer).answer
                if answer is not None:
                    self._newest, self._received = answer, self._received + answer.size


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")
