"""Makes a rule safe beside a loss-scale optimizer.

Such an optimizer skips a step by what it sees of its own rank's gradients. A rank that skipped
alone would fall a step behind, or leave the others waiting in a collective. So the ranks agree on
an overflow first, and it then shows as NaN on all of them.
"""

from typing import List, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group, collective_name
from gradwire.compat import GradsAndVars
from gradwire.compression.engine.exchange import all_ranks_agree
from gradwire.errors import UsageError
from gradwire.graphs import upstream
from gradwire.optimizers.rules.rule import Rule
from gradwire.rank_state import rank_state
from gradwire.sparse import Gradient, all_finite, values_of

_AGREEMENT = "gradwire_overflow_agreed"
"""Names an agreement that was made in `compute_gradients`, for a scaler outside."""


def finite_for(
    rule: Rule, gradients: Sequence[Gradient], variables: Sequence[tf.Variable]
) -> tf.Tensor:
    """Whether the gradients are finite on all ranks that take this step together."""
    if rule.is_asynchronous or rule.skips_alone:
        return all_finite(map(values_of, gradients))
    return _agreed(gradients, variables)


def _agreed(gradients: Sequence[Gradient], variables: Sequence[tf.Variable]) -> tf.Tensor:
    finite = all_finite(map(values_of, gradients))
    names = sorted(variable.name for variable in variables)
    key = rank_state().tensor_names.claim(object(), f"overflow of {names[0]}")
    return all_ranks_agree(Group().by_messages(), [finite], collective_name(key, *names))


def shown_to_all(rule: Rule, pairs: GradsAndVars) -> GradsAndVars:
    """The gradients for a scaler outside, which calls `apply_gradients` only if they are finite."""
    present = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
    if rule.is_asynchronous or not present:
        return pairs
    gradients, variables = zip(*present)
    finite = tf.identity(_agreed(gradients, variables), _AGREEMENT)
    shown = iter(nan_unless(finite, gradients))
    return [(None if gradient is None else next(shown), variable) for gradient, variable in pairs]


def require_shown_to_all(rule: Rule, gradients: Sequence[Gradient]) -> None:
    sources = upstream(values_of(gradient).op for gradient in gradients)
    if not rule.is_asynchronous and not any(_AGREEMENT in op.name for op in sources):
        raise UsageError(
            "The loss-scale optimizer has judged gradients that it did not compute, so one rank "
            "could skip a step alone. Use its minimize, or put it inside: "
            "SynchronousSGDOptimizer(LossScaleOptimizer(optimizer)), and likewise for the others."
        )


def nan_unless(finite: tf.Tensor, gradients: Sequence[Gradient]) -> List[Gradient]:
    def spoil(gradient: Gradient) -> Gradient:
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient * np.nan
        # A row of its own, as this rank's slices may have none.
        shape = tf.concat([[1], tf.shape(gradient.values)[1:]], 0)
        row = tf.fill(shape, tf.constant(np.nan, gradient.dtype))
        values = tf.concat([gradient.values, row], 0)
        indices = tf.pad(gradient.indices, [[0, 1]])
        return tf.IndexedSlices(values, indices, gradient.dense_shape)

    return list(
        tf.cond(finite, lambda: list(gradients), lambda: list(map(spoil, gradients)), strict=True)
    )
