"""Runs one of two exchanges, as a tensor decides.

This is not `tf.cond`, inside which a user's memory could not make its variables. The tensors pass
through bare switches, and everything computed from those on the side that is not taken is skipped.
"""

from typing import Callable, List, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.ops.control_flow_ops import merge, switch

from gradwire.compression.traffic import Exchanged, Traffic
from gradwire.graphs import BRANCH

Branch = Callable[[List[tf.Tensor]], Exchanged]


def either(
    condition: tf.Tensor, tensors: Sequence[tf.Tensor], if_true: Branch, if_false: Branch
) -> Exchanged:
    """`condition` must be the same on every rank. Each branch's `finite` must use its tensors."""
    switched = [switch(tensor, condition, name=BRANCH) for tensor in tensors]
    outputs = []
    for side, branch in enumerate((if_false, if_true)):
        exchanged = branch([pair[side] for pair in switched])
        with tf.control_dependencies([exchanged.finite]):
            values = [exchanged.finite, *exchanged.traffic, *exchanged.results]
            outputs.append([tf.identity(value) for value in values])
    finite, *merged = [merge(list(pair), name=BRANCH)[0] for pair in zip(*outputs)]
    counts = len(Traffic._fields)
    return Exchanged(merged[counts:], finite, Traffic(*merged[:counts]))
