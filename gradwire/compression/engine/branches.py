"""Runs one of several exchanges, as a tensor decides.

This is not `tf.cond`, inside which a user's memory could not make its variables. The tensors pass
through bare switches, and everything computed from those in a branch that is not taken is skipped.
"""

from typing import Callable, List, Sequence

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.compression.engine.traffic import ExchangeResult, Traffic
from gradwire.graphs import BRANCH
from gradwire.sparse import Gradient, from_parts, is_sparse, parts_of

Branch = Callable[[List[Gradient]], ExchangeResult]


def one_of(
    conditions: Sequence[tf.Tensor], tensors: Sequence[Gradient], branches: Sequence[Branch]
) -> ExchangeResult:
    """Exactly one condition must hold, and the same on every rank.

    Each branch's `finite` must use its tensors.
    """
    outputs, parts = [], parts_of(tensors)
    for condition, branch in zip(conditions, branches):
        passed = [compat.switch(part, condition, name=BRANCH)[1] for part in parts]
        exchanged = branch(from_parts(list(map(is_sparse, tensors)), passed))
        with tf.control_dependencies([exchanged.finite]):
            values = [exchanged.finite, *exchanged.traffic, *parts_of(exchanged.results)]
            outputs.append([tf.identity(value) for value in values])
    finite, *merged = [compat.merge(list(values), name=BRANCH)[0] for values in zip(*outputs)]
    fields = len(Traffic._fields)
    results = from_parts(list(map(is_sparse, exchanged.results)), merged[fields:])
    return ExchangeResult(results, finite, Traffic(*merged[:fields]))


def either(
    condition: tf.Tensor, tensors: Sequence[Gradient], if_true: Branch, if_false: Branch
) -> ExchangeResult:
    return one_of([~condition, condition], tensors, [if_false, if_true])
