"""The path of embedding gradients, which are `IndexedSlices` before it and after it.

Ranks touch different rows, so payloads are always gathered. docs/compression.md has the rule.
"""

from typing import Dict, Sequence

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import collective_name
from gradwire.compression.engine import per_tensor
from gradwire.compression.engine.plan import Fused
from gradwire.compression.engine.transaction import Item, Transaction
from gradwire.graphs import HOST
from gradwire.sparse import all_finite, merged, with_values


def exchange(
    plan: Fused, items: Sequence[Item], transaction: Transaction
) -> Dict[str, tf.IndexedSlices]:
    """Returns each item's result by key."""

    def is_coded(dtype: tf.DType) -> bool:
        return dtype == tf.float16 or plan.codec.takes(dtype)

    coded = [item for item in items if is_coded(item.tensor.dtype)]
    with tf.name_scope("rows"):
        results = _exchange_coded(plan, coded, transaction) if coded else {}
        for item in items:
            if item.key not in results:
                results[item.key] = _exchange_exactly(item, transaction)
    return results


def _exchange_coded(
    plan: Fused, items: Sequence[Item], transaction: Transaction
) -> Dict[str, tf.IndexedSlices]:
    keys, given = [item.key for item in items], [item.tensor for item in items]
    codec, momenta = plan.codec.for_rows(keys, transaction)
    if plan.feedback.clip is not None:
        given = [merged(each) for each in given]  # The norm is that of the rows' sums.
    bucket = plan.feedback.bucket(
        [tf.cast(each.values, tf.float32) for each in given], keys, transaction
    )
    if codec.kind == "share" and plan.feedback.keeps_residual:
        bucket.state["sweeps"] = transaction.staged_slots(plan.feedback.owner, keys, "sweep")
    attrs = codec.encoder_attrs(bucket, transaction)
    values, encoding = bucket.tensors, codec.encoding(bucket, transaction)

    ops, group = cc_ops.load(), transaction.group
    with tf.device(HOST):
        tables = {
            "lengths": [tf.cast(each.dense_shape[0], tf.int64) for each in given],
            "codec": codec.name,
            "kind": codec.kind,
            "value_bytes": [2 if each.dtype == tf.float16 else 4 for each in given],
        }
        ids = [tf.cast(each.indices, tf.int64) for each in given]
        id_bytes = [each.indices.dtype.size for each in given]
        payload = ops.gradwire_encode_rows(
            values, *encoding, ids, id_bytes=id_bytes, gamma=bucket.gamma, **tables, **attrs
        )
        transaction.payloads.append(payload)
        payloads = group.allgather(payload, collective_name(*keys, "rows"))
        divisor, factor = codec.scaling(transaction)
        if momenta:  # The decoder's state follows the mean, also where the sum is asked for.
            divisor, factor = group.size, factor * (group.size // divisor)
        scaling = {"divisor": divisor, "factor": factor}
        sums, ids, finite = ops.gradwire_decode_rows(
            values, *encoding, payloads, count=group.size, **tables, **scaling, **momenta
        )
    transaction.agreed_flags.append(finite)
    results = {}
    for key, each, total, rows in zip(keys, given, sums, ids):
        total, rows = tf.cast(total, each.dtype), tf.cast(rows, each.indices.dtype)
        results[key] = tf.IndexedSlices(total, rows, each.dense_shape)
        if total.dtype.size < 4:
            transaction.agreed_flags.append(all_finite([total]))
    return results


def _exchange_exactly(item: Item, transaction: Transaction) -> tf.IndexedSlices:
    """For the types that float32 cannot hold."""
    options, group, mine = transaction.options, transaction.group, merged(item.tensor)
    parts = {"values": per_tensor.scale(mine.values, options.prescale), "ids": mine.indices}
    transaction.payloads.extend(parts.values())
    values, ids = (group.allgather(parts[part], collective_name(item.key, part)) for part in parts)
    total = merged(tf.IndexedSlices(values, ids, mine.dense_shape))
    result = per_tensor.finish_sum(total.values, transaction)
    transaction.agreed_flags.append(all_finite([result]))
    return with_values(total, result)
