"""Collectives on Python values. They have graphs of their own, so the caller's may be finalised."""

import io
import pickle
from typing import Any, Callable, Dict, List, Tuple, TypeVar

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.graphs import host_only

MAX_BYTES = 2**31 - 1  # MPI counts in a C int.

# A larger value travels in a second collective, once the ranks know that all of theirs fit.
_SMALL_BYTES = 1 << 16

T = TypeVar("T")


def session_with_own_thread() -> tf.Session:
    """On the default graph. The process's threads may all be held by ops that wait for it."""
    config = host_only(use_per_session_threads=True, inter_op_parallelism_threads=1)
    return tf.Session(config=config)


def on_vectors(collective: Callable[..., tf.Tensor], *dtypes: tf.DType) -> Callable[..., Any]:
    """Builds `collective` once, as a function of NumPy vectors of these types."""
    with tf.Graph().as_default():
        inputs = [tf.placeholder(dtype, [None]) for dtype in dtypes]
        result, session = collective(*inputs), session_with_own_thread()
    return lambda *vectors: session.run(result, dict(zip(inputs, vectors)))


class HostChannel:
    """What `allgather_value` keeps for each group and name."""

    def __init__(self, group: Group, name: str) -> None:
        self._size = group.size
        if group.size > 1:
            self._gather = on_vectors(lambda mine: group.allgather(mine, name), tf.uint8)

    def allgather(self, value: T) -> List[T]:
        try:
            content, fault = pickle.dumps(value, pickle.HIGHEST_PROTOCOL), None
        except Exception as error:
            content, fault = b"", repr(error)
        mine = len(content), fault, content if len(content) <= _SMALL_BYTES else None
        sizes, faults, contents = zip(*self._gather_pickles(pickle.dumps(mine)))
        if sum(sizes) > MAX_BYTES:
            raise UsageError(
                f"The ranks' values take {sum(sizes):,} bytes together, and one gather holds "
                f"{MAX_BYTES:,}. Gather them in parts."
            )
        for rank, fault in enumerate(faults):
            if fault:
                raise UsageError(f"Rank {rank}'s value cannot be pickled: {fault}.")
        if None in contents:
            return self._gather_pickles(content)
        return list(map(pickle.loads, contents))

    def _gather_pickles(self, mine: bytes) -> List[Any]:
        stream = io.BytesIO(self._gather(np.frombuffer(mine, np.uint8)) if self._size > 1 else mine)
        return [pickle.load(stream) for _ in range(self._size)]


_channels: Dict[Tuple[int, int, str], HostChannel] = {}


def allgather_value(group: Group, value: T, name: str = "gradwire_gathering") -> List[T]:
    """Every rank's value, in rank order. One that cannot be pickled is an error on all ranks.

    All ranks call it in one order. Threads that may call it at the same time need different names.
    """
    key = group.process_set.process_set_id, group.size, name
    if key not in _channels:
        _channels[key] = HostChannel(group, name)
    return _channels[key].allgather(value)
