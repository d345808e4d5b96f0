"""Transfers files between ranks whose hosts share no file system."""

import contextlib
import os
from pathlib import Path
from typing import Iterator, List, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.host import HostChannel
from gradwire.files import atomic_write

_CHUNK_BYTES = 16 << 20


class FileTransfer:
    """Built with the graph. All ranks of the channel call its methods, in the same order."""

    def __init__(self, channel: HostChannel) -> None:
        self._channel, self._group = channel, channel.group
        with tf.name_scope("gradwire_transfer"):
            self._chunk = tf.placeholder(tf.uint8, [None])
            self._shares = tf.placeholder(tf.int32, [self._group.size])
            self._arrived = self._group.alltoall(self._chunk, self._shares, "gradwire_files")

    def remote_ranks(self, session: tf.Session, directory: Path) -> List[int]:
        """The ranks whose `directory` is not the one that rank 0 sees."""
        if self._group.size == 1:
            return []
        name = f".probe-{os.urandom(8).hex()}"
        if self._group.rank == 0:
            # Without the probe all count as remote, which is slower and never wrong.
            with contextlib.suppress(OSError):
                for stale in directory.glob(".probe-*"):
                    stale.unlink()
                (directory / name).touch()
        probe = directory / self._channel.allgather(session, name)[0]
        sees = self._channel.allgather(session, os.path.exists(probe))
        if self._group.rank == 0 and sees[0]:
            probe.unlink()
        return [rank for rank in range(1, self._group.size) if not sees[rank]]

    def send(self, session: tf.Session, outgoing: Sequence[Tuple[int, Path]], into: Path) -> None:
        """Sends each file to its rank, and puts those that arrive here `into` a folder.

        A file that is missing does not arrive. Any other error is raised only at the end, so that
        the other ranks are not left waiting.
        """
        failures: List[OSError] = []
        offers = []
        for to, path in outgoing:
            try:
                if path.is_file():
                    offers.append((to, str(path), path.stat().st_size))
            except OSError as error:
                failures.append(error)
        for sender, files in enumerate(self._channel.allgather(session, offers)):
            for receiver, name, size in files:
                sent = _read(Path(name), failures) if sender == self._group.rank else iter(())
                chunks = self._chunks(session, sent, receiver, size)
                try:
                    if receiver == self._group.rank and not failures:
                        with atomic_write(into / Path(name).name) as handle:
                            handle.writelines(chunks)
                except OSError as error:
                    failures.append(error)
                for _ in chunks:
                    pass
        if failures:
            raise failures[0]

    def _chunks(
        self, session: tf.Session, sent: Iterator[bytes], receiver: int, size: int
    ) -> Iterator[bytes]:
        for _ in range(0, size, _CHUNK_BYTES):
            chunk = np.frombuffer(next(sent, b""), np.uint8)
            shares = chunk.size * (np.arange(self._group.size) == receiver)
            yield session.run(self._arrived, {self._chunk: chunk, self._shares: shares}).tobytes()


def _read(path: Path, failures: List[OSError]) -> Iterator[bytes]:
    try:
        with path.open("rb") as source:
            yield from iter(lambda: source.read(_CHUNK_BYTES), b"")
    except OSError as error:
        failures.append(error)
