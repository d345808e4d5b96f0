"""The global variables that differ between ranks by design, and those that should not."""

import contextlib
import zlib
from typing import ContextManager, Dict, Iterable, Iterator, List, Optional, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.host import HostChannel
from gradwire.collectives.replicas import Replicas
from gradwire.graphs import load_all, per_graph

# Before a variable's name in a rank's part of a checkpoint.
PREFIX = "variable "


class OwnVariables:
    """All of them under model averaging; else those registered as local, with their slots."""

    def __init__(self, channel: HostChannel) -> None:
        self._channel = channel
        replicas, step = per_graph(Replicas), tf.train.get_global_step()
        local = tuple(f"{name.rpartition(':')[0]}/" for name in replicas.local_variables)
        self._variables = {
            PREFIX + each.op.name: each
            for each in _by_name(tf.global_variables())
            if (replicas.may_differ or f"{each.op.name}/".startswith(local))
            and each is not step
            and each.dtype.base_dtype != tf.string
        }
        self._averaged = [
            each
            for each in self._variables.values()
            if replicas.may_differ and each.dtype.is_floating
        ]
        self._alike = [
            each
            for each in _by_name(tf.trainable_variables())
            if PREFIX + each.op.name not in self._variables
        ]

    def get(self, session: tf.Session) -> Dict[str, np.ndarray]:
        return {name: np.asarray(value) for name, value in session.run(self._variables).items()}

    def set(self, session: tf.Session, values: Dict[str, np.ndarray]) -> None:
        load_all(
            session,
            [(self._variables[key], values[key]) for key in values if key in self._variables],
        )

    def averaged(
        self, session: tf.Session, parts: Iterable[Dict[str, np.ndarray]]
    ) -> ContextManager[None]:
        """For a while, this rank holds the mean model. `parts` has what `get` gave on each rank.

        They have been written anyway, and a sum would cross a slow link once more.
        """
        names = [PREFIX + each.op.name for each in self._averaged]
        totals = [np.zeros(each.shape.as_list()) for each in self._averaged]
        for part in parts if names else ():
            for total, name in zip(totals, names):
                total += part[name]
        means = [total / self._channel.group.size for total in totals]
        return holding(session, self._averaged, means)

    def describe_drift(self, session: tf.Session) -> Optional[str]:
        """Compares a checksum of each weight that all ranks should hold alike."""
        if self._channel.group.size == 1 or not self._alike:
            return None
        sums = [zlib.crc32(np.ascontiguousarray(value).data) for value in session.run(self._alike)]
        differs = np.array(self._channel.allgather(session, sums))
        differs = differs != differs[0]
        if not differs.any():
            return None
        ranks, weights = np.flatnonzero(differs.any(1)), np.flatnonzero(differs.any(0))
        return (
            f"rank {', '.join(map(str, ranks))} and rank 0 differ in {len(weights)} of "
            f"{len(self._alike)} weights, such as {self._alike[weights[0]].op.name}"
        )


def mean_over_ranks(
    channel: HostChannel, session: tf.Session, variables: Sequence[tf.Variable]
) -> List[np.ndarray]:
    if not variables:
        return []
    values = session.run(variables)
    means = channel.mean(session, np.concatenate([value.ravel() for value in values]))
    ends = np.cumsum([value.size for value in values])
    return [mean.reshape(value.shape) for value, mean in zip(values, np.split(means, ends[:-1]))]


@contextlib.contextmanager
def holding(
    session: tf.Session, variables: Sequence[tf.Variable], values: Sequence[object]
) -> Iterator[None]:
    """Gives the first variables these values, and afterwards their own again."""
    changed = list(variables)[: len(values)]
    # A fetched value may share its memory with the variable.
    before = [np.copy(value) for value in session.run(changed)]
    try:
        load_all(session, zip(changed, values))
        yield
    finally:
        load_all(session, zip(changed, before))


def _by_name(variables: Sequence[tf.Variable]) -> List[tf.Variable]:
    return sorted(variables, key=lambda each: each.name)
