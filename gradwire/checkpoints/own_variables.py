"""The global variables whose values differ between ranks, so that each rank saves its own."""

import zlib
from typing import Callable, Dict, Iterable, List, Optional

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.graphs import load_all
from gradwire.rank_state import RankState

# Before a variable's name in a rank's part of a checkpoint.
PREFIX = "variable "

MOVING_STATISTICS = ("moving_mean", "moving_variance", "moving_stddev", "renorm_")

Values = Dict[str, np.ndarray]


class OwnVariables:
    """Some differ by design: all under model averaging, or else the local ones and their slots.

    Any other may follow its rank's examples, as a moving average does, which only its values tell.
    """

    def __init__(self, group: Group, state: RankState) -> None:
        self._group, self._is_of_the_model = group, state.is_of_the_model
        step = tf.train.get_global_step()
        self._variables = {
            PREFIX + each.op.name: each
            for each in sorted(tf.global_variables(), key=lambda each: each.name)
            if each is not step and each.dtype.base_dtype != tf.string
        }
        local = tuple(f"{PREFIX}{name.rpartition(':')[0]}/" for name in state.local_variables)
        self._by_design = [
            key for key in self._variables if state.may_differ or f"{key}/".startswith(local)
        ]
        self.averaged = [
            key
            for key, each in self._variables.items()
            if each.dtype.is_floating and (state.may_differ or is_moving_statistic(each))
        ]
        weights = {PREFIX + each.op.name for each in tf.trainable_variables()}
        self._alike = sorted(weights.difference(self._by_design))

    def find_differing(self, variables: Values) -> Dict[str, List[int]]:
        """Those that do not differ by design, each with the ranks whose value is not rank 0's.

        All ranks call it, with their values by the names of the variables' ops.
        """
        keys = sorted(set(self._variables).difference(self._by_design))
        if self._group.size == 1 or not keys:
            return {}
        values = [variables[self._variables[key].op.name] for key in keys]
        mine = [zlib.crc32(np.ascontiguousarray(value).data) for value in values]
        sums = np.array(allgather_value(self._group, mine))
        differs = (sums != sums[0]).T
        return {key: np.flatnonzero(row).tolist() for key, row in zip(keys, differs) if row.any()}

    def describe_drift(self, differing: Dict[str, List[int]]) -> Optional[str]:
        """Of the weights that all ranks should hold alike."""
        weights = [key for key in self._alike if key in differing]
        if not weights:
            return None
        ranks = sorted({rank for key in weights for rank in differing[key]})
        return (
            f"rank {', '.join(map(str, ranks))} and rank 0 differ in {len(weights)} of "
            f"{len(self._alike)} weights, such as {self._variables[weights[0]].op.name}"
        )

    def get(self, variables: Values, differing: Iterable[str]) -> Values:
        keys = [*self._by_design, *differing]
        return {key: variables[self._variables[key].op.name] for key in keys}

    def set(self, session: tf.Session, values: Values) -> None:
        load_all(
            session,
            [(self._variables[key], values[key]) for key in values if key in self._variables],
        )

    def mean_keys(self, differing: Iterable[str], with_slots: bool = True) -> List[str]:
        """Those of the variables whose mean over the ranks is the model's."""
        keys = sorted({*self._by_design, *differing}.intersection(self.averaged))
        return [key for key in keys if with_slots or self._is_of_the_model(self._variables[key])]


def mean_of_parts(parts: Iterable[Values], is_wanted: Callable[[str], bool]) -> Values:
    """A name that a part lacks stands for zeros there."""
    totals: Values = {}
    types: Dict[str, np.dtype] = {}
    count = 0
    for part in parts:
        count += 1
        for name in filter(is_wanted, part):
            totals[name] = totals.get(name, 0) + part[name].astype(np.float64)
            types[name] = part[name].dtype
    return {name: np.asarray(total / count).astype(types[name]) for name, total in totals.items()}


def is_moving_statistic(variable: tf.Variable) -> bool:
    leaf = variable.op.name.rsplit("/", 1)[-1]
    return bool(variable.dtype.is_floating and leaf.startswith(MOVING_STATISTICS))
