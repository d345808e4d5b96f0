"""`backward_passes_per_step`: sums gradients on each rank, and exchanges every few passes.

The sums are per-rank state in unscaled units. A pass that overflows on any rank is NaN on all and
is left out: it neither joins the sums nor counts. Agreeing on that costs one 4-byte allreduce.
"""

from typing import Callable, List, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import collective_name
from gradwire.compression.engine import state
from gradwire.compression.engine.branches import either
from gradwire.compression.engine.exchange import all_ranks_agree, rerouted
from gradwire.compression.engine.traffic import ExchangeResult, no_traffic
from gradwire.compression.engine.transaction import ExchangeOptions, Item
from gradwire.rank_state import rank_state
from gradwire.sparse import Gradient, all_finite, densify, is_sparse, rows_of

Exchange = Callable[[Sequence[Item], ExchangeOptions], ExchangeResult]


def accumulate(
    exchange: Exchange, items: Sequence[Item], options: ExchangeOptions, passes: int, average: bool
) -> Tuple[ExchangeResult, tf.Tensor]:
    """The results, which are zeros on a pass that only adds to the sums; and whether the wrapped
    optimizer must see this pass: to apply it, or to learn of an overflow."""
    keys = sorted(item.key for item in items)
    registry, owner = rank_state(), object()
    tables = [item for item in items if is_sparse(item.tensor)]
    slots = [registry.slot(owner, f"{item.key}/accumulated") for item in items]
    slots += [registry.slot(owner, f"{item.key}/touched") for item in tables]
    count_slot = registry.slot(owner, f"{keys[0]}/passes")

    added = [
        tf.cast(densify(item.tensor, item.shape), tf.float32) * options.prescale for item in items
    ]
    added += [_lookups_of_each_row(item.tensor) for item in tables]
    sums = [state.read(slot, value) + value for slot, value in zip(slots, added)]
    count = state.read(count_slot, tf.zeros([])) + 1
    finite = all_ranks_agree(options.group, [all_finite(sums)], collective_name("pass", *keys))
    is_last = tf.logical_and(finite, count >= passes)

    touched = {item.key: lookups > 0 for item, lookups in zip(tables, sums[len(items) :])}

    def as_given(totals: List[tf.Tensor]) -> List[Gradient]:
        return [
            rows_of(total, item.tensor, touched[item.key]) if item.key in touched else total
            for item, total in zip(items, totals)
        ]

    def exchange_sums(totals: List[tf.Tensor]) -> ExchangeResult:
        typed = rerouted(items, as_given(totals))
        # Dividing first keeps the residuals in the units of the gradient that is applied.
        return exchange(typed, options._replace(prescale=1 / passes if average else 1.0))

    def wait(totals: List[tf.Tensor]) -> ExchangeResult:
        with tf.control_dependencies([tf.identity(totals[0])]):
            zeros = list(map(_zeros_like, items, totals))
            return ExchangeResult(zeros, tf.constant(True), no_traffic())

    totals = [tf.cast(total, item.tensor.dtype) for item, total in zip(items, sums)]
    values, arrived, counted = either(is_last, totals, exchange_sums, wait)

    # The sums restart even if their exchange overflowed, as they would only overflow again.
    kept = tf.cast(~is_last, tf.float32)
    staged: List[tf.Operation] = [
        state.stage(slot, value * kept) for slot, value in zip([*slots, count_slot], [*sums, count])
    ]
    with tf.control_dependencies(staged):
        _, committed = state.commit([*slots, count_slot], [finite])
    values, all_well = state.commit([], [committed, arrived], values)
    return ExchangeResult(values, all_well, counted), is_last | ~all_well


def _lookups_of_each_row(slices: tf.IndexedSlices) -> tf.Tensor:
    ones = tf.ones_like(slices.indices, tf.float32)
    return tf.unsorted_segment_sum(ones, slices.indices, slices.dense_shape[0])


def _zeros_like(item: Item, total: tf.Tensor) -> Gradient:
    """A table gets one row, which can show an overflow."""
    if not is_sparse(item.tensor):
        return tf.zeros_like(total)
    row = tf.zeros_like(total[:1])
    return tf.IndexedSlices(row, tf.zeros([1], item.tensor.indices.dtype), item.tensor.dense_shape)
