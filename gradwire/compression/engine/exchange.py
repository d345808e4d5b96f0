"""Builds one exchange: some tensors go to all ranks, and either all take effect or none does.

Each tensor takes the fused path (fused.py, or rows.py for an embedding) or the per-tensor one
(per_tensor.py). They only stage their new state. One commit op then waits for every result. If
anything was Inf or NaN on any rank, it drops the staged state and returns NaN for every tensor, on
every rank alike.
"""

import functools
import re
from typing import Callable, Dict, List, Optional, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives import joining, messages
from gradwire.collectives.group import Group, collective_name
from gradwire.compression.engine import fused, per_tensor, rows, state, traffic
from gradwire.compression.engine.branches import either
from gradwire.compression.engine.plan import DenseRule, ExchangePlan, Fused
from gradwire.compression.engine.traffic import ExchangeResult
from gradwire.compression.engine.transaction import ExchangeOptions, Item, Transaction
from gradwire.compression.engine.user_variables import UserVariables
from gradwire.errors import UsageError
from gradwire.graphs import recording_ops
from gradwire.rank_state import rank_state
from gradwire.sparse import (
    Gradient,
    all_finite,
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
    names = rank_state().tensor_names
    if name is not None:
        return Item(tensor, name, names.claim(owner, name), shape)
    # A tensor's own name changes with any op that only some ranks build; its shape does not.
    key = names.claim(object(), f"unnamed {tensor.dtype.base_dtype.name} {shape}")
    return Item(tensor, key, key, shape)


def rerouted(items: Sequence[Item], tensors: Sequence[Gradient], suffix: str = "") -> List[Item]:
    """The items with other tensors; and with a `suffix`, other state and collectives."""
    return [item._replace(tensor=new, key=item.key + suffix) for item, new in zip(items, tensors)]


def exchange(
    plan: ExchangePlan,
    dense: DenseRule,
    items: Sequence[Item],
    options: ExchangeOptions,
    local: Sequence[Gradient],
) -> ExchangeResult:
    """Reduces `items` over the group. The results are theirs, in order, and then `local`.

    `local` are tensors that stay on this rank, but whose overflow counts too.
    """
    if not dense.steps or not items:
        return _exchange(plan, dense, items, options, local)

    clock = Transaction(options)
    first = min(items, key=last_layer_first)
    step = clock.step(first.key, first.tensor)
    options = options._replace(step=step, riders=())

    def branch(
        plan: ExchangePlan, dense: DenseRule, suffix: str, tensors: List[Gradient]
    ) -> ExchangeResult:
        routed = rerouted(items, tensors, suffix)
        return _exchange(plan, dense, routed, options, tensors[len(items) :])

    exchanged = either(
        step < dense.steps,
        [*(item.tensor for item in items), *local],
        functools.partial(branch, dense.plan, DenseRule(dense.plan), " dense"),
        functools.partial(branch, plan, dense, ""),
    )
    results, finite = state.commit(clock.slots, [exchanged.finite], exchanged.results)
    return ExchangeResult(results, finite, exchanged.traffic)


def _exchange(
    plan: ExchangePlan,
    dense: DenseRule,
    items: Sequence[Item],
    options: ExchangeOptions,
    local: Sequence[Gradient],
) -> ExchangeResult:
    transaction = Transaction(options)
    ordered = sorted(items, key=last_layer_first, reverse=True)
    kept_dense, compressed = _partition(ordered, dense.covers)

    with tf.name_scope("gradwire"):
        with recording_ops() as all_ops:
            results, rest = _exchange_fused(plan, compressed, transaction)
            results.update(_exchange_dense(dense.plan, kept_dense, transaction))
            with recording_ops() as users_ops:
                results.update(per_tensor.exchange(plan, rest, transaction))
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
        messages.send_together(all_ops, options.riders)
        restored = variables.restore_unless(tf.reduce_all(agreed))
        with tf.control_dependencies([*restored, *options.riders]):
            values, finite = state.commit(transaction.slots, agreed, [*values, *local])
        given = [item.tensor for item in items]
        for place, slices in enumerate(given):
            # Only now, since a table has no rows to show an overflow in if it is all zeros.
            if is_sparse(slices) and not is_sparse(values[place]):
                values[place] = rows_of(values[place], slices)
        joining.note_collectives(all_ops)
        crossing = filter(options.group.crosses_the_link, all_ops)
        counted = traffic.measure(
            given, transaction.payloads, crossing, options.group.size, transaction.repeated_sums
        )
    return ExchangeResult(values, finite, counted)


def all_ranks_agree(group: Group, flags: Sequence[tf.Tensor], name: str) -> tf.Tensor:
    """Whether every flag is true on every rank."""
    return tf.equal(group.sum(tf.cast(~tf.reduce_all(flags), tf.int32), name), 0)


def _partition(
    items: Sequence[Item], test: Callable[[Item], bool]
) -> Tuple[List[Item], List[Item]]:
    return [item for item in items if test(item)], [item for item in items if not test(item)]


def _exchange_fused(
    plan: ExchangePlan, items: List[Item], transaction: Transaction
) -> Tuple[Dict[str, Gradient], List[Item]]:
    """The results of those that the kernels take, and the other items."""
    if plan.fused is None:
        return {}, items
    codec = plan.fused.codec
    tables, tensors = _partition(items, lambda item: is_sparse(item.tensor))
    taken, rest = _partition(tensors, lambda item: codec.takes(item.tensor.dtype))
    results: Dict[str, Gradient] = {}
    for own, members in _by_codec(plan.fused, taken):
        results.update(fused.exchange(own, plan.label, members, transaction))
    for own, members in _by_codec(plan.fused, tables):
        results.update(rows.exchange(own, members, transaction))
    return results, rest


def _by_codec(plan: Fused, items: List[Item]) -> List[Tuple[Fused, List[Item]]]:
    """A bucket has one ratio, and names may be given others."""
    groups: Dict[int, Tuple[Fused, List[Item]]] = {}
    for item in items:
        codec = plan.codec.for_tensor(item.name)
        groups.setdefault(id(codec), (plan._replace(codec=codec), []))[1].append(item)
    return list(groups.values())


def _exchange_dense(
    plan: ExchangePlan, items: List[Item], transaction: Transaction
) -> Dict[str, Gradient]:
    results, rest = _exchange_fused(plan, items, transaction)
    floats, integers = _partition(rest, lambda item: item.tensor.dtype.is_floating)
    results.update(per_tensor.exchange(plan, floats, transaction))
    for item in integers:
        transaction.payloads.append(per_tensor.scale(item.tensor, transaction.options.prescale))
        total = transaction.sum(transaction.payloads[-1], collective_name(item.key))
        results[item.key] = per_tensor.finish_sum(total, transaction)
    return results


def last_layer_first(item: Item) -> Tuple[List[Union[int, str]], str]:
    """Ranks may build their graphs in different orders, so only names can order the tensors.

    Reading numbers as numbers keeps neighbouring layers together, whose gradients come together.
    """
    pieces = re.split("([0-9]+)", item.key)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], item.key
