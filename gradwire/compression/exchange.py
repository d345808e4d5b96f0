"""Builds one exchange: some tensors go to all ranks, and either all take effect or none does.

Each tensor takes the fast path (buckets.py) or the general one (general.py). Both only stage their
new state. One commit op then waits for every result. If anything was Inf or NaN on any rank, it
drops the staged state and returns NaN for every tensor, on every rank alike.
"""

import functools
import re
import warnings
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import Group, collective_name
from gradwire.compression import buckets, eager, general, state, traffic
from gradwire.compression.branches import either
from gradwire.compression.traffic import Exchanged
from gradwire.compression.transaction import Item, Options, Transaction
from gradwire.compression.user_variables import UserVariables
from gradwire.errors import GradwireWarning, UsageError
from gradwire.graphs import all_finite, per_graph, recording_ops

Gradient = Union[tf.Tensor, tf.IndexedSlices]


def densify(gradient: Gradient) -> tf.Tensor:
    """Adds up the repeated rows of an embedding gradient, to compress it like any other."""
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.convert_to_tensor(gradient)
    if gradient.dense_shape is None:
        raise UsageError("IndexedSlices need a dense_shape to be compressed.")
    rows = tf.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])
    shape = tf.get_static_value(gradient.dense_shape)
    if shape is not None:
        rows.set_shape(shape)
    return rows


def make_item(owner: object, tensor: Gradient, name: Optional[str]) -> Item:
    """Tensors share their state if they have one name and one owner."""
    dense = densify(tensor)
    if (dense.shape.num_elements() or 0) > cc_ops.MAX_ELEMENTS:
        raise UsageError(
            f"{name or dense.name} has {dense.shape.num_elements():,} elements; the limit is "
            f"{cc_ops.MAX_ELEMENTS:,}. Partition the variable."
        )
    names = per_graph(state.RankState).tensor_names
    if name is not None:
        return Item(dense, name, names.claim(owner, name))
    # A tensor's own name changes with any op that only some ranks build; its shape does not.
    key = names.claim(object(), f"unnamed {dense.dtype.base_dtype.name} {dense.shape}")
    return Item(dense, key, key)


@eager.not_converted
def exchange_one(
    grc: Any,
    tensor: Gradient,
    name: Optional[str],
    options: Options,
    step: Optional[general.Step] = None,
) -> tf.Tensor:
    def build(items: Sequence[Item], options: Options) -> List[tf.Tensor]:
        return exchange(grc, items, options, step=step).results

    grc._refuse_single_tensors()
    if name is None and tf.executing_eagerly():
        tensor = densify(tensor)
        name = f"unnamed {tensor.dtype.name} {tensor.shape}"
        if getattr(grc.memory, "_key", None) != "none":
            warnings.warn(
                "In eager mode a tensor without a name is known by its shape and type alone, so "
                f"all that are {name} share one memory. Pass a name for each.",
                GradwireWarning,
                stacklevel=2,
            )
    item = make_item(grc.memory, tensor, name)
    return eager.run(grc, build, [item], options, step is None)[0]


def exchange(
    grc: Any,
    items: Sequence[Item],
    options: Options,
    local: Sequence[tf.Tensor] = (),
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
    local: Sequence[tf.Tensor],
    step: Optional[general.Step],
) -> Exchanged:
    """What `exchange` does for a communicator with one compressor."""
    if not grc.dense_steps or not items:
        return _exchange(grc, items, options, local, step)

    clock = Transaction(options)
    first = min(items, key=_last_layer_first)
    options = options._replace(step=clock.step(first.key, first.tensor))

    def branch(communicator: Any, suffix: str, tensors: List[tf.Tensor]) -> Exchanged:
        routed = [
            Item(tensor, each.name, each.key + suffix) for each, tensor in zip(items, tensors)
        ]
        own_step = None if suffix else step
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
    local: Sequence[tf.Tensor],
    step: Optional[general.Step],
) -> Exchanged:
    transaction = Transaction(options)
    ordered = sorted(items, key=_last_layer_first, reverse=True)
    integers, floats = _partition(ordered, lambda item: not item.tensor.dtype.is_floating)
    kept_dense, compressed = _partition(floats, grc._keeps_dense)
    fast, rest = _partition(compressed, lambda item: buckets.accepts(grc, item.tensor))

    with tf.name_scope("gradwire"):
        with recording_ops() as all_ops:
            results = buckets.exchange(grc, fast, transaction)
            results.update(_exchange_dense(grc._dense(), kept_dense, transaction))
            results.update(_exchange_integers(integers, transaction))
            with recording_ops() as users_ops:
                results.update(general.exchange(grc, step or grc.step, rest, transaction))
            variables = UserVariables(users_ops, [item.tensor for item in rest], options.group)
            values = [results[item.key] for item in items]
            flags = transaction.local_flags + variables.finite_after(values)
            flags += [all_finite(local)] if local else []
            if flags:
                name = collective_name("finite", *(item.key for item in ordered))
                transaction.agreed_flags.append(all_ranks_agree(options.group, flags, name))
        agreed = transaction.agreed_flags or [tf.constant(True)]
        with tf.control_dependencies(variables.restore_unless(tf.reduce_all(agreed))):
            values, finite = state.commit(transaction.slots, agreed, [*values, *local])
        dense = [item.tensor for item in items]
        counted = traffic.measure(dense, transaction.payloads, all_ops, options.group.size)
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


def _exchange_dense(
    dense: Any, items: List[Item], transaction: Transaction
) -> Dict[str, tf.Tensor]:
    fast, rest = _partition(items, lambda item: buckets.accepts(dense, item.tensor))
    return {
        **buckets.exchange(dense, fast, transaction),
        **general.exchange(dense, dense.step, rest, transaction),
    }


def _last_layer_first(item: Item) -> Tuple[List[Any], str]:
    """Ranks may build their graphs in different orders, so only names can order the tensors.

    Reading numbers as numbers keeps neighbouring layers together, whose gradients come together.
    """
    pieces = re.split("([0-9]+)", item.key)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], item.key


def _exchange_integers(items: Sequence[Item], transaction: Transaction) -> Dict[str, tf.Tensor]:
    """Counts are reduced exactly, and their mean is rounded down."""
    results = {}
    for item in items:
        transaction.payloads.append(item.tensor)
        total = transaction.sum(item.tensor, collective_name(item.key))
        results[item.key] = total // transaction.divisor(True)
    return results
