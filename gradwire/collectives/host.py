"""Collectives on Python values, which add no op to the graph when they are called."""

import json
import pickle
import struct
from typing import Any, Callable, Dict, List, Sequence, Tuple, TypeVar

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.graphs import host_only

MAX_BYTES = 2**31 - 1  # MPI counts in a C int.

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_Gather = Callable[[np.ndarray], np.ndarray]
_gathers: Dict[Tuple[int, int], _Gather] = {}


class HostChannel:
    """Built with the graph, and used through any session on it. All ranks call in one order."""

    def __init__(self, group: Group, name: str = "gradwire_host") -> None:
        """Channels that are used at the same time, by different threads, need different names."""
        self.group = group
        with tf.name_scope("gradwire_host"):
            self._bytes = tf.placeholder(tf.uint8, [None])
            self._all_bytes = group.allgather(self._bytes, f"{name}_bytes")
            self._numbers = tf.placeholder(tf.float64, [None])
            self._sum = group.sum(self._numbers, f"{name}_numbers")

    def allgather(self, session: tf.Session, value: object) -> List[Any]:
        """Every rank's value, in rank order. Values travel as JSON, so tuples arrive as lists."""
        text = json.dumps(value).encode()
        framed = np.frombuffer(_LENGTH.pack(len(text)) + text, np.uint8)
        gathered = session.run(self._all_bytes, {self._bytes: framed}).tobytes()
        values, offset = [], 0
        while offset < len(gathered):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(gathered, offset)[0]
            values.append(json.loads(gathered[start:offset]))
        return values

    def mean(self, session: tf.Session, values: np.ndarray) -> np.ndarray:
        """The mean over ranks, in float64."""
        total: np.ndarray = session.run(self._sum, {self._numbers: values.ravel()})
        return total.reshape(values.shape) / self.group.size


def allgather_numbers(group: Group, numbers: Sequence[int]) -> np.ndarray:
    """A row for each rank, in one collective. All give equally many."""
    return _gather_of(group)(np.array(numbers, np.int64)).view(np.int64).reshape(group.size, -1)


def allgather_value(group: Group, value: T) -> List[T]:
    """Every rank's value, in rank order, for a caller that has no session of its own at hand.

    It goes through a graph of its own. A value that cannot be pickled is an error on all ranks.
    """
    try:
        content, fault = pickle.dumps(value, pickle.HIGHEST_PROTOCOL), False
    except Exception as error:
        content, fault = repr(error).encode(), True
    sizes, faults = allgather_numbers(group, [len(content), fault]).T
    if sizes.sum() > MAX_BYTES:
        raise UsageError(
            f"The ranks' values take {sizes.sum():,} bytes together, and one gather holds "
            f"{MAX_BYTES:,}. Gather them in parts."
        )
    parts = np.split(_gather_of(group)(np.frombuffer(content, np.uint8)), np.cumsum(sizes)[:-1])
    if faults.any():
        rank = faults.argmax()
        raise UsageError(
            f"Rank {rank}'s value cannot be pickled: {parts[rank].tobytes().decode()}."
        )
    return [pickle.loads(part) for part in parts]


def _gather_of(group: Group) -> _Gather:
    """Takes any array, and returns the bytes of all ranks' arrays."""
    if group.size == 1:
        return lambda values: values.view(np.uint8)
    key = group.process_set.process_set_id, group.size
    if key not in _gathers:
        with tf.Graph().as_default():
            mine = tf.placeholder(tf.uint8, [None])
            gathered = group.allgather(mine, "gradwire_gathering")
            session = tf.Session(config=host_only())
        _gathers[key] = lambda values: session.run(gathered, {mine: values.view(np.uint8)})
    return _gathers[key]
