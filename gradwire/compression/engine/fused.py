"""The fused path: one encoder, one collective and one decoder for each bucket of tensors.

Bucketing is transport only. Each tensor is compressed as it would be alone.
"""

from typing import Dict, Sequence

import tensorflow.compat.v1 as tf

from gradwire.collectives.buckets import fill_buckets
from gradwire.compression.engine import traffic
from gradwire.compression.engine.plan import Fused
from gradwire.compression.engine.transaction import Item, Transaction
from gradwire.errors import UsageError
from gradwire.sparse import all_finite

# Large enough to spread the cost of a collective, small enough to overlap the backward pass.
BUCKET_ELEMENTS = 1 << 20
# A bias is not worth a collective of its own, so less than this joins a bucket that is full.
_NEGLIGIBLE_SHARE = 1 / 128

# MPI counts the bytes of an allgather in 32 bits.
MAX_GATHERED_BYTES = 2**31 - 1


def exchange(
    plan: Fused, label: str, items: Sequence[Item], transaction: Transaction
) -> Dict[str, tf.Tensor]:
    """Returns each item's result by key. The codec takes their types."""
    plan = plan._replace(transport=transaction.options.transport or plan.transport)
    _check_traffic(plan, label, items, transaction.group.size)
    results = {}
    negligible = _NEGLIGIBLE_SHARE * BUCKET_ELEMENTS
    for members in fill_buckets(items, _elements, BUCKET_ELEMENTS, negligible):
        with tf.name_scope("bucket"):
            tensors = [tf.cast(item.tensor, tf.float32) for item in members]
            bucket = plan.feedback.bucket(tensors, [item.key for item in members], transaction)
            tensors, finite = plan.transport.exchange(plan.codec, bucket, transaction)
            transaction.agreed_flags.append(finite)
            for item, result in zip(members, tensors):
                results[item.key] = tf.cast(result, item.tensor.dtype.base_dtype)
                if item.tensor.dtype.size < result.dtype.size:
                    transaction.agreed_flags.append(all_finite([results[item.key]]))
    return results


def _elements(item: Item) -> int:
    size = item.tensor.shape.num_elements()
    return BUCKET_ELEMENTS if size is None else int(size)


def _check_traffic(plan: Fused, label: str, items: Sequence[Item], ranks: int) -> None:
    share, payload, dense = plan.transport.received_share(ranks), 0, 0
    for item in items:
        most = plan.codec.planned_bytes(item.tensor.shape)
        if plan.transport.gathers and ranks > 1 and (1 + share) * most > MAX_GATHERED_BYTES:
            raise UsageError(
                f"{item.name} would gather {ranks * most:,} bytes from {ranks} ranks; the limit is "
                f"{MAX_GATHERED_BYTES:,}. Lower the ratio, or partition the variable."
            )
        payload += most
        dense += (item.tensor.shape.num_elements() or 0) * item.tensor.dtype.size
    traffic.warn_if_above_dense(label, share * payload, dense, ranks)
