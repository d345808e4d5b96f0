"""The fast path: one encoder, one collective and one decoder for each bucket of tensors.

Bucketing is transport only. Each tensor is compressed as it would be alone.
"""

from typing import TYPE_CHECKING, Any, Dict, Iterator, List, Sequence

import tensorflow.compat.v1 as tf

from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.compressors.powersgd import PowerSGDCompressor
from gradwire.compression.engine import traffic
from gradwire.compression.engine.transaction import Item, Transaction
from gradwire.errors import UsageError
from gradwire.graphs import all_finite

if TYPE_CHECKING:
    from gradwire.compression.communicators import Communicator

# Large enough to spread the cost of a collective, small enough to overlap the backward pass.
BUCKET_ELEMENTS = 1 << 20
# A bias is not worth a collective of its own, so less than this joins a bucket that is full.
_NEGLIGIBLE_SHARE = 1 / 128

# MPI counts the bytes of an allgather in 32 bits.
MAX_GATHERED_BYTES = 2**31 - 1


def is_compiled(grc: "Communicator") -> bool:
    """Whether the kernels do exactly what the methods of `grc` and its parts would."""
    compressor = grc.compressor
    return (
        isinstance(compressor, (CompiledCompressor, PowerSGDCompressor))
        and getattr(grc.memory, "_key", None) is not None
        and hasattr(grc, "_exchange_bucket")
        and _is_built_in(compressor, "compress", "decompress", "aggregate")
        and _is_built_in(grc.memory, "compensate", "update")
        and _is_built_in(grc, "step", "send_receive")
    )


def _is_built_in(part: object, *methods: str) -> bool:
    return all(
        method not in vars(part)
        and getattr(type(part), method).__module__.startswith("gradwire.compression.")
        for method in methods
    )


def exchange(grc: Any, items: Sequence[Item], transaction: Transaction) -> Dict[str, tf.Tensor]:
    """Returns each item's result by key. `grc` is compiled, and takes their types."""
    _check_traffic(grc, items, transaction.group.size)
    results = {}
    for bucket in _fill_buckets(items):
        with tf.name_scope("bucket"):
            for item, result in zip(bucket, _exchange_bucket(grc, bucket, transaction)):
                results[item.key] = tf.cast(result, item.tensor.dtype.base_dtype)
                if item.tensor.dtype.size < result.dtype.size:
                    transaction.agreed_flags.append(all_finite([results[item.key]]))
    return results


def _fill_buckets(items: Sequence[Item]) -> Iterator[List[Item]]:
    bucket: List[Item] = []
    filled = 0
    for item in items:
        size = item.tensor.shape.num_elements()
        size = BUCKET_ELEMENTS if size is None else size
        is_negligible = min(filled, size) <= _NEGLIGIBLE_SHARE * BUCKET_ELEMENTS
        if filled + size > BUCKET_ELEMENTS and not is_negligible:
            yield bucket
            bucket, filled = [], 0
        bucket.append(item)
        filled += size
    if bucket:
        yield bucket


def _exchange_bucket(grc: Any, bucket: Sequence[Item], transaction: Transaction) -> List[tf.Tensor]:
    keys = [item.key for item in bucket]
    gradients = [tf.cast(item.tensor, tf.float32) for item in bucket]
    gradients, feedback = grc.memory._fuse(gradients, keys, transaction)
    results, finite = grc._exchange_bucket(gradients, keys, transaction, feedback)
    transaction.agreed_flags.append(finite)
    return list(results)


def _check_traffic(grc: Any, items: Sequence[Item], ranks: int) -> None:
    if not items:
        return
    payload = dense = 0
    for item in items:
        size = item.tensor.shape.num_elements() or 0
        most = grc.compressor._planned_bytes(item.tensor.shape)
        if (
            grc._gathers
            and ranks > 1
            and (1 + grc._received_share(ranks)) * most > MAX_GATHERED_BYTES
        ):
            raise UsageError(
                f"{item.name} would gather {ranks * most:,} bytes from {ranks} ranks; the limit is "
                f"{MAX_GATHERED_BYTES:,}. Lower the ratio, or partition the variable."
            )
        payload += most
        dense += size * item.tensor.dtype.size
    traffic.warn_if_above_dense(grc, payload, dense, ranks)
