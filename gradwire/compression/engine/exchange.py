"""Builds one exchange: some tensors go to all ranks, and either all take effect or none does.

Each tensor takes the fast path (buckets.py, or rows.py for an embedding) or the general one
(general.py). They only stage their new state. One commit op then waits for every result. If
anything was Inf or NaN on any rank, it drops the staged state and returns NaN for every tensor, on
every rank alike.
"""

import functools
import re
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives import joining
from gradwire.collectives.group import Group, collective_name
from gradwire.compression.engine import fused as buckets
from gradwire.compression.engine import per_tensor as general
from gradwire.compression.engine import rows, state, traffic
from gradwire.compression.engine.branches import either
from gradwire.compression.engine.traffic import Exchanged
from gradwire.compression.engine.transaction import Item, Options, Transaction
from gradwire.compression.engine.user_variables import UserVariables
from gradwire.errors import UsageError
from gradwire.graphs import all_finite, per_graph, recording_ops
from gradwire.sparse import (
    Gradient,
    checked,
    densify,
    is_sparse,
    parts_of,
    rows_of,
    shape_of,
    values_of,
)


def make_item(
    owner: object, tensor: Gradient, name: Optional[str], shape: Optional[tf.TensorShape] = None
) -> Item:
    """Tensors share their state if they have one name and one owner. `shape` is the variable's."""
    tensor = checked(tensor, shape) if is_sparse(tensor) else densify(tensor, shape)
    shape = shape_of(tensor)
    if (shape.num_elements() or 0) > cc_ops.MAX_ELEMENTS and not is_sparse(tensor):
        raise UsageError(
            f"{name or tensor.name} has {shape.num_elements():,} elements; the limit is "
            f"{cc_ops.MAX_ELEMENTS:,}. Partition the variable."
        )
    names = per_graph(state.RankState).tensor_names
    if name is not None:
        return Item(tensor, name, names.claim(owner, name), shape)
    # A tensor's own name changes with any op that only some ranks build; its shape does not.
    key = names.claim(object(), f"unnamed {tensor.dtype.base_dtype.name} {shape}")
    return Item(tensor, key, key, shape)


def rerouted(items: Sequence[Item], tensors: Sequence[Gradient], suffix: str = "") -> List[Item]:
    """The items with other tensors; and with a `suffix`, other state and collectives."""
    return [item._replace(tensor=new, key=item.key + suffix) for item, new in zip(items, tensors)]


def exchange(
    grc: Any,
    items: Sequence[Item],
    options: Options,
    local: Sequence[Gradient] = (),
    step: Optional[general.Step] = None,
) -> Exchanged:
    """Reduces `items` over the group. The results are theirs, in order, and then `local`.

    Args:
        local: tensors that stay on this rank, but whose overflow counts too.
        step: what the general path calls, if not `grc.step`.
    """
    if tf.executing_eagerly():
        raise UsageError(
            "A tf.train.Optimizer takes grace= in graph mode only. In eager mode, use "
            "DistributedGradientTape or a Keras optimizer."
        )
    grc._check_parts()  # A part may have been replaced since it was made.
    _check_world_size(grc, options.group)
    exchanged: Exchanged = grc._exchange_all(items, options, local, step)
    return exchanged


def after_dense_steps(
    grc: Any,
    items: Sequence[Item],
    options: Options,
    local: Sequence[Gradient],
    step: Optional[general.Step],
) -> Exchanged:
    """What `exchange` does for a communicator with one compressor."""
    if not grc.dense_steps or not items:
        return _exchange(grc, items, options, local, step)

    clock = Transaction(options)
    first = min(items, key=_last_layer_first)
    options = options._replace(step=clock.step(first.key, first.tensor))

    def branch(communicator: Any, suffix: str, tensors: List[Gradient]) -> Exchanged:
        routed, own_step = rerouted(items, tensors, suffix), None if suffix else step
        return _exchange(communicator, routed, options, tensors[len(items) :], own_step)

    exchanged = either(
        options.step < grc.dense_steps,
        [*(item.tensor for item in items), *local],
        functools.partial(branch, grc._dense(), " dense"),
        functools.partial(branch, grc, ""),
    )
    results, finite = state.commit(clock.slots, [exchanged.finite], exchanged.results)
    return Exchanged(results, finite, exchanged.traffic)


def _exchange(
    grc: Any,
    items: Sequence[Item],
    options: Options,
    local: Sequence[Gradient],
    step: Optional[general.Step],
) -> Exchanged:
    transaction = Transaction(options)
    ordered = sorted(items, key=_last_layer_first, reverse=True)
    kept_dense, compressed = _partition(
        ordered, lambda item: not item.tensor.dtype.is_floating or grc._keeps_dense(item)
    )

    with tf.name_scope("gradwire"):
        with recording_ops() as all_ops:
            results, rest = _exchange_compiled(grc, compressed, transaction)
            results.update(_exchange_dense(grc._dense(), kept_dense, transaction))
            with recording_ops() as users_ops:
                results.update(general.exchange(grc, step or grc.step, rest, transaction))
            variables = UserVariables(
                users_ops, [values_of(item.tensor) for item in rest], options.group
            )
            values = [results[item.key] for item in items]
            flags = transaction.local_flags + variables.finite_after(parts_of(values))
            flags += [all_finite(map(values_of, local))] if local else []
            if flags:
                name = collective_name("finite", *(item.key for item in ordered))
                transaction.agreed_flags.append(all_ranks_agree(options.group, flags, name))
        agreed = transaction.agreed_flags or [tf.constant(True)]
        with tf.control_dependencies(variables.restore_unless(tf.reduce_all(agreed))):
            values, finite = state.commit(transaction.slots, agreed, [*values, *local])
        given = [item.tensor for item in items]
        for place, slices in enumerate(given):
            # Only now, since a table has no rows to show an overflow in if it is all zeros.
            if is_sparse(slices) and not is_sparse(values[place]):
                values[place] = rows_of(values[place], slices)
        joining.note_collectives(all_ops)
        counted = traffic.measure(
            given, transaction.payloads, all_ops, options.group.size, transaction.repeated_sums
        )
    return Exchanged(values, finite, counted)


def all_ranks_agree(group: Group, flags: Sequence[tf.Tensor], name: str) -> tf.Tensor:
    """Whether every flag is true on every rank."""
    return tf.equal(group.sum(tf.cast(~tf.reduce_all(flags), tf.int32), name), 0)


def _check_world_size(grc: Any, group: Group) -> None:
    for part in (grc, grc.compressor, grc.memory):
        stated = getattr(part, "world_size", None)
        if stated is not None and stated != group.size:
            raise UsageError(
                f"{type(part).__name__} has world_size={stated}, but {group.size} rank(s) take "
                f"part. Pass {group.size}, or leave world_size out."
            )


def _partition(
    items: Sequence[Item], test: Callable[[Item], bool]
) -> Tuple[List[Item], List[Item]]:
    return [item for item in items if test(item)], [item for item in items if not test(item)]


def _exchange_compiled(
    grc: Any, items: List[Item], transaction: Transaction
) -> Tuple[Dict[str, Gradient], List[Item]]:
    """The results of those that the kernels take, and the other items."""
    if not buckets.is_compiled(grc):
        return {}, items
    tables, dense = _partition(items, lambda item: is_sparse(item.tensor))
    fast, rest = _partition(dense, lambda item: grc.compressor._takes(item.tensor.dtype))
    results = buckets.exchange(grc, fast, transaction)
    return {**results, **rows.exchange(grc, tables, transaction)}, rest


def _exchange_dense(dense: Any, items: List[Item], transaction: Transaction) -> Dict[str, Gradient]:
    results, rest = _exchange_compiled(dense, items, transaction)
    floats, integers = _partition(rest, lambda item: item.tensor.dtype.is_floating)
    results.update(general.exchange(dense, dense.step, floats, transaction))
    for item in integers:
        transaction.payloads.append(general.scale(item.tensor, transaction.options.prescale))
        total = transaction.sum(transaction.payloads[-1], collective_name(item.key))
        results[item.key] = general.finish_sum(total, transaction)
    return results


def _last_layer_first(item: Item) -> Tuple[List[Any], str]:
    """Ranks may build their graphs in different orders, so only names can order the tensors.

    Reading numbers as numbers keeps neighbouring layers together, whose gradients come together.
    """
    pieces = re.split("([0-9]+)", item.key)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], item.key
