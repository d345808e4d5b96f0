"""The per-tensor path: GRACE's methods, called for one tensor after another."""

import inspect
from typing import Callable, Dict, Sequence, TypeVar

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import collective_name
from gradwire.compression.engine import traffic
from gradwire.compression.engine.plan import ExchangePlan
from gradwire.compression.engine.transaction import Factor, Item, Transaction
from gradwire.errors import UsageError, warn
from gradwire.graphs import HOST
from gradwire.sparse import all_finite, densify, is_sparse

T = TypeVar("T")

_LARGE_TABLE = 1 << 20


def call_with_name(method: Callable[..., T], tensor: tf.Tensor, name: str) -> T:
    """Until 2020, GRACE's `compress` and `step` took no name."""
    try:
        inspect.signature(method).bind(tensor, name)
    except TypeError:
        return method(tensor)
    return method(tensor, name)


def exchange(
    plan: ExchangePlan, items: Sequence[Item], transaction: Transaction
) -> Dict[str, tf.Tensor]:
    """Returns each item's result by key. That of `IndexedSlices` is the whole table."""
    first_payload = len(transaction.payloads)
    results = {}
    for item in items:
        # Horovod names a collective after its scope, so those that a subclass builds by itself
        # get one that depends on the tensor alone.
        with tf.name_scope(None), tf.name_scope(collective_name(item.key)):
            whole = item._replace(tensor=densify(item.tensor, item.shape))
            results[item.key] = _exchange_item(plan, whole, transaction)
        if is_sparse(item.tensor) and (item.shape.num_elements() or 0) > _LARGE_TABLE:
            warn(
                f"{item.name} is an embedding of {item.shape.num_elements():,} elements, and "
                f"{plan.label} has parts of your own, which are given all of it in "
                "every step. Built-in parts, and dense_names=, send only the rows that were "
                "touched. sparse_as_dense=True says that the whole table is meant."
            )
    _check_traffic(plan, items, transaction.payloads[first_payload:], transaction.group.size)
    return results


def _exchange_item(plan: ExchangePlan, item: Item, transaction: Transaction) -> tf.Tensor:
    options, dtype = transaction.options, item.tensor.dtype.base_dtype
    tensor = scale(item.tensor, options.prescale)
    finite = all_finite([tensor])
    transaction.local_flags.append(finite)
    # The step will be undone, and the user's ops need not cope with an Inf or NaN.
    harmless = tf.where_v2(finite, tensor, tf.zeros([], dtype))
    with transaction.handling(item):
        result = tf.convert_to_tensor(call_with_name(plan.step, harmless, item.name))
    if not result.shape.is_compatible_with(item.tensor.shape):
        raise UsageError(
            f"{plan.label} turned {item.name}, of shape {item.tensor.shape}, into a "
            f"tensor of shape {result.shape}."
        )
    if not options.average and not transaction.knows_of_sum and plan.averages:
        result *= transaction.group.size  # A user's send_receive always takes the mean.
    result = scale(tf.cast(result, dtype), options.postscale)
    result.set_shape(item.tensor.shape)
    transaction.agreed_flags.append(all_finite([result]))
    return result


def finish_sum(total: tf.Tensor, transaction: Transaction) -> tf.Tensor:
    """From the ranks' exact sum to the result."""
    divisor, factor = transaction.divisor(True), transaction.options.postscale
    if total.dtype.is_floating or factor != 1:
        return scale(total, factor / divisor)
    return tf.truncatediv(total, divisor)


def scale(tensor: tf.Tensor, factor: Factor) -> tf.Tensor:
    """As in Horovod, integers are then rounded towards zero."""
    if isinstance(factor, float) and factor == 1:
        return tensor
    dtype = tensor.dtype.base_dtype
    wide = tf.float32 if dtype.is_floating and dtype != tf.float64 else tf.float64
    factor = tf.cast(tf.convert_to_tensor(factor, dtype_hint=wide), wide)
    return tf.cast(tf.cast(tensor, wide) * factor, dtype)


def divide(tensor: tf.Tensor, divisor: int) -> tf.Tensor:
    if divisor == 1:
        return tensor
    # A divisor in plain sight would be turned into a reciprocal, which rounds differently.
    with tf.device(HOST):
        hidden = cc_ops.load().gradwire_opaque(tf.constant(divisor))
    return tensor / tf.cast(hidden, tensor.dtype)


def _check_traffic(
    plan: ExchangePlan, items: Sequence[Item], payloads: Sequence[tf.Tensor], ranks: int
) -> None:
    sent = sum((each.shape.num_elements() or 0) * each.dtype.size for each in payloads)
    dense = sum((item.shape.num_elements() or 0) * item.tensor.dtype.size for item in items)
    traffic.warn_if_above_dense(plan.label, plan.received_share(ranks) * sent, dense, ranks)
