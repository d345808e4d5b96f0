"""Collectives on Python values, which add no op to the graph when they are called."""

import json
import struct
from typing import Any, List, Optional

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group

_LENGTH = struct.Struct("<Q")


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

    def allgather(self, session: tf.Session, value: Any) -> List[Any]:
        """Every rank's value, in rank order. Values are made of JSON's types."""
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


def gather_once(
    group: Group, value: Any, config: Optional[tf.ConfigProto] = None, name: str = "gradwire_host"
) -> List[Any]:
    """`HostChannel.allgather` for a caller that has no session."""
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        return HostChannel(group, name).allgather(session, value)
