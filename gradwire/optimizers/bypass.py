"""Notices gradients that reach `apply_gradients` without having been exchanged."""

from typing import Collection, List

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import EXCHANGES
from gradwire.compat import GradsAndVars
from gradwire.errors import warn
from gradwire.graphs import upstream
from gradwire.rank_state import rank_state


def is_exchange(op: tf.Operation) -> bool:
    return op.type in EXCHANGES or op.type == "GradwireCommit"


def find_bypassed(pairs: GradsAndVars, exchanged_variables: Collection[str]) -> List[str]:
    """`exchanged_variables` names those that `compute_gradients` has exchanged a gradient for."""
    if rank_state().take_exchange:  # The job exchanges every gradient, and checks that itself.
        return []
    bypassed = []
    for gradient, variable in pairs:
        if not isinstance(gradient, (tf.Tensor, tf.IndexedSlices)):
            continue
        sources = upstream([gradient.op], stop_at=is_exchange)
        if any(map(is_exchange, sources)):
            continue
        # Exchanged gradients may come back through a feed, or a variable that sums them.
        is_derived_here = any("gradients" in op.name for op in sources if op.inputs)
        if is_derived_here or variable.name not in exchanged_variables:
            bypassed.append(variable.name)
    return bypassed


def warn_if_bypassed(
    pairs: GradsAndVars,
    exchanged_variables: Collection[str],
    stacklevel: int = 3,
) -> None:
    bypassed = [] if tf.executing_eagerly() else find_bypassed(pairs, exchanged_variables)
    if bypassed:
        others = f" and {len(bypassed) - 1} more" if len(bypassed) > 1 else ""
        warn(
            f"apply_gradients got gradients for {bypassed[0]}{others} that were never exchanged, "
            "so each rank would train a model of its own. Get them from this optimizer's "
            "compute_gradients, not from tf.gradients.",
            stacklevel=stacklevel,
        )
