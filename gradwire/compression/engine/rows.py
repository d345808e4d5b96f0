"""The path of embedding gradients, which are `IndexedSlices` before it and after it.

Ranks touch different rows, so payloads are always gathered. docs/embeddings.md has the rule.
"""

from typing import Any, Dict, List, Sequence

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import collective_name
from gradwire.compression.compressors.none import NoneCompressor
from gradwire.compression.compressors.powersgd import PowerSGDCompressor
from gradwire.compression.engine import per_tensor as general
from gradwire.compression.engine.transaction import Item, Transaction, slot_of
from gradwire.graphs import HOST, all_finite
from gradwire.sparse import merged, with_values


def exchange(
    grc: Any, items: Sequence[Item], transaction: Transaction
) -> Dict[str, tf.IndexedSlices]:
    """Returns each item's result by key. The parts of `grc` are all built in."""

    def is_coded(dtype: tf.DType) -> bool:
        return dtype == tf.float16 or bool(grc.compressor._takes(dtype))

    coded = [item for item in items if is_coded(item.tensor.dtype)]
    with tf.name_scope("rows"):
        results = _exchange_coded(grc, coded, transaction) if coded else {}
        for item in items:
            if item.key not in results:
                results[item.key] = _exchange_exactly(item, transaction)
    return results


def _exchange_coded(
    grc: Any, items: Sequence[Item], transaction: Transaction
) -> Dict[str, tf.IndexedSlices]:
    keys, given = [item.key for item in items], [item.tensor for item in items]
    compressor, momenta = grc.compressor, {}
    if isinstance(compressor, PowerSGDCompressor):
        compressor, momenta = NoneCompressor(), _momenta_of(compressor, keys, transaction)
    if getattr(grc.memory, "gradient_clipping", False):
        given = [merged(each) for each in given]  # The norm is that of the rows' sums.
    values = [tf.cast(each.values, tf.float32) for each in given]
    values, feedback = grc.memory._fuse(values, keys, transaction)
    if compressor._kind == "share" and "residuals" in feedback:
        feedback["sweeps"] = transaction.staged_slots(grc.memory, keys, "sweep")
    feedback.update(compressor._own_state(keys, transaction))
    encoding = compressor._encoding(values, keys, transaction)

    ops, group = cc_ops.load(), transaction.group
    with tf.device(HOST):
        tables = {
            "lengths": [tf.cast(each.dense_shape[0], tf.int64) for each in given],
            "codec": compressor._codec,
            "kind": compressor._kind,
            "value_bytes": [2 if each.dtype == tf.float16 else 4 for each in given],
        }
        ids = [tf.cast(each.indices, tf.int64) for each in given]
        id_bytes = [each.indices.dtype.size for each in given]
        payload = ops.gradwire_encode_rows(
            values, *encoding, ids, id_bytes=id_bytes, **tables, **feedback
        )
        transaction.payloads.append(payload)
        payloads = group.allgather(payload, collective_name(*keys, "rows"))
        scaling = compressor._scaling(transaction)
        if momenta:  # As on the dense path, PowerSGD's state follows the mean.
            scaling["factor"] *= group.size // scaling["divisor"]
            scaling["divisor"] = group.size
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


def _momenta_of(
    compressor: PowerSGDCompressor, keys: List[str], transaction: Transaction
) -> Dict[str, Any]:
    """Ranks could only share factors of the whole table, so PowerSGD keeps just its momentum."""
    for key in keys:
        slot_of(compressor, key, "q")  # A checkpoint from `sparse_as_dense` has one.
    if not compressor.momentum_factor:
        return {}
    slots = transaction.staged_slots(compressor, keys, "momentum")
    return {"momenta": slots, "momentum": compressor.momentum_factor}


def _exchange_exactly(item: Item, transaction: Transaction) -> tf.IndexedSlices:
    """For the types that float32 cannot hold."""
    options, group, mine = transaction.options, transaction.group, merged(item.tensor)
    parts = {"values": general.scale(mine.values, options.prescale), "ids": mine.indices}
    transaction.payloads.extend(parts.values())
    values, ids = (group.allgather(parts[part], collective_name(item.key, part)) for part in parts)
    total = merged(tf.IndexedSlices(values, ids, mine.dense_shape))
    result = general.finish_sum(total.values, transaction)
    transaction.agreed_flags.append(all_finite([result]))
    return with_values(total, result)
