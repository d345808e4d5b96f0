"""Transfers files between ranks whose hosts share no file system. All ranks call together."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Callable, Iterator, List, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives import mailbox
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value, on_vectors
from gradwire.files import atomic_write

_CHUNK_BYTES = 16 << 20
_NAME = "gradwire_files"


def remote_ranks(group: Group, directory: Path) -> List[int]:
    """The ranks whose `directory` is not the one that rank 0 sees."""
    if group.size == 1:
        return []
    name = f".probe-{os.urandom(8).hex()}"
    if group.rank == 0:
        # Without the probe all count as remote, which is slower and never wrong.
        with contextlib.suppress(OSError):
            for stale in directory.glob(".probe-*"):
                stale.unlink()
            (directory / name).touch()
    probe = directory / allgather_value(group, name)[0]
    sees = allgather_value(group, os.path.exists(probe))
    if group.rank == 0 and sees[0]:
        probe.unlink()
    return [rank for rank in range(1, group.size) if not sees[rank]]


def send(group: Group, outgoing: Sequence[Tuple[int, Path]], into: Path) -> None:
    """Sends each file to its rank, and puts those that arrive here `into` a folder.

    A file that is missing does not arrive. Any other error is raised only at the end, so that the
    other ranks are not left waiting.
    """
    failures: List[OSError] = []
    offers = []
    for to, path in outgoing:
        try:
            if path.is_file():
                offers.append((to, path, path.stat().st_size))
        except OSError as error:
            failures.append(error)
    everyones = allgather_value(group, offers, _NAME)
    if not failures and not any(everyones):
        return
    carry = _carrier(group)

    def arriving(sent: Iterator[bytes], receiver: int, size: int) -> Iterator[bytes]:
        for _ in range(0, size, _CHUNK_BYTES):
            yield carry(next(sent, b""), receiver)

    for sender, files in enumerate(everyones):
        for receiver, path, size in files:
            sent = _read(path, failures) if sender == group.rank else iter(())
            chunks = arriving(sent, receiver, size)
            try:
                if receiver == group.rank and not failures:
                    with atomic_write(into / path.name) as handle:
                        handle.writelines(chunks)
            except OSError as error:
                failures.append(error)
            for _ in chunks:
                pass
    if failures:
        raise failures[0]


def _carrier(group: Group) -> Callable[[bytes, int], bytes]:
    """A function that takes this rank's chunk and its receiver, and returns what arrives here."""
    box, members, ranks = mailbox.current(), group.members, np.arange(group.size)
    if box is None:
        build = functools.partial(group.alltoall, name=f"{_NAME}_chunks")
        alltoall = on_vectors(build, tf.uint8, tf.int32)
        return lambda chunk, to: bytes(
            alltoall(np.frombuffer(chunk, np.uint8), len(chunk) * (ranks == to))
        )
    name, exchange = mailbox.name_among(members, f"{_NAME}_chunks"), box.exchange
    return lambda chunk, to: b"".join(
        exchange(name, {**dict.fromkeys(members, b""), members[to]: chunk})
    )


def _read(path: Path, failures: List[OSError]) -> Iterator[bytes]:
    try:
        with path.open("rb") as source:
            yield from iter(lambda: source.read(_CHUNK_BYTES), b"")
    except OSError as error:
        failures.append(error)
