"""How `Alltoall` exchanges a bucket, or one tensor of a user's own parts.

The slices are those of cc_ops/kernels/slices.h, on either path.
"""

import hashlib
from typing import Any, Dict, List, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import collective_name
from gradwire.compression.engine import per_tensor as general
from gradwire.compression.engine.transaction import Transaction, headroom
from gradwire.errors import UsageError
from gradwire.graphs import HOST, all_finite

SHORTEST_SLICE = 1024

Payload = Sequence[tf.Tensor]


def first_owner(key: str, ranks: int) -> int:
    """Spreads the small tensors, whatever buckets they are in."""
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:4], "little") % ranks


def exchange_bucket(
    compressor: Any,
    tensors: List[tf.Tensor],
    keys: List[str],
    transaction: Transaction,
    feedback: Dict[str, Any],
) -> Tuple[List[tf.Tensor], tf.Tensor]:
    """The results, and whether they are finite."""
    ops, group = cc_ops.load(), transaction.group
    slicing = {
        "codec": compressor._codec,
        "ranks": group.size,
        "first_owners": [first_owner(key, group.size) for key in keys],
    }
    own = {**slicing, **feedback, "rank": group.rank}
    with tf.device(HOST):
        encoding = compressor._encoding(tensors, keys, transaction)
        payloads, shares = ops.gradwire_encode_slices(tensors, *encoding, **own)
        received = group.alltoall(payloads, shares, collective_name(*keys, "slices"))
        reduced = ops.gradwire_reduce_slices(tensors, *encoding, received, **own)
        transaction.payloads.append(reduced)
        results, finite = ops.gradwire_decode_slices(
            tensors,
            *encoding,
            group.allgather(reduced, collective_name(*keys, "sums")),
            **compressor._scaling(transaction),
            **slicing,
        )
    return list(results), finite


def exchange_tensor(
    compressor: Any, tensor: tf.Tensor, transaction: Transaction
) -> Tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns what this rank had to send, what it has sent, and the sum over the ranks.

    The first includes what the other ranks have sent for this rank's slice.
    """
    assert transaction.item is not None
    group, key = transaction.group, transaction.item.key
    slices = _cut(tensor, group.size)
    owners = [(first_owner(key, group.size) + number) % group.size for number in range(len(slices))]
    mine = owners.index(group.rank) if group.rank in owners else None

    of_sums = _WithHeadroom(compressor, group.size) if _is_half(compressor) else compressor

    def compress_all(coder: Any, round_name: str) -> List[Tuple[Payload, Any]]:
        """Every slice, also where only the context is needed, so that all ranks build alike."""
        names = [f"{key} {round_name} {number}" for number in range(len(slices))]
        return [general.call_with_name(coder.compress, *pair) for pair in zip(slices, names)]

    first = compress_all(compressor, "slice")
    outgoing = [tf.zeros([0], tf.uint8)] * group.size
    for owner, (payload, _) in zip(owners, first):
        if owner != group.rank:
            outgoing[owner] = _pack(payload)
    shares = tf.stack([tf.size(each) for each in outgoing])
    received = group.alltoall(tf.concat(outgoing, 0), shares, transaction.next_collective())
    if mine is not None and group.size > 1:
        like, ctx = first[mine]
        for payload in _unpack(received, [like] * (group.size - 1)):
            slices[mine] += tf.reshape(compressor.decompress(payload, ctx), [-1])

    second = compress_all(of_sums, "sum")
    # A graph optimiser drops the alltoall on a rank that owns nothing, unless its result is used.
    with tf.device(HOST), tf.control_dependencies([cc_ops.load().gradwire_opaque(received)]):
        reduced = tf.identity(outgoing[group.rank] if mine is None else _pack(second[mine][0]))
    transaction.payloads.append(reduced)
    gathered = group.allgather(reduced, transaction.next_collective())
    by_rank = sorted(range(len(slices)), key=owners.__getitem__)
    payloads = dict(zip(by_rank, _unpack(gathered, [second[number][0] for number in by_rank])))
    sums = [of_sums.decompress(payloads[number], ctx) for number, (_, ctx) in enumerate(second)]
    sent = [
        sums[number] if number == mine else compressor.decompress(*pair)
        for number, pair in enumerate(first)
    ]
    return _join(slices, tensor), _join(sent, tensor), _join(sums, tensor)


def _is_half(compressor: Any) -> bool:
    return bool(getattr(compressor, "_summable_as", None) == tf.float16)


class _WithHeadroom:
    """Divides a sum that is too large for float16, as `Slices::Reduce` does."""

    def __init__(self, compressor: Any, ranks: int) -> None:
        self._compressor, self._headroom = compressor, headroom(ranks)

    def compress(self, tensor: tf.Tensor, name: str) -> Tuple[Payload, Any]:
        fits = all_finite([tf.cast(tensor, tf.float16)])
        factor = tf.cast(tf.where(fits, 1.0, self._headroom), tensor.dtype)
        payload, ctx = general.call_with_name(self._compressor.compress, tensor / factor, name)
        return [*payload, factor], ctx

    def decompress(self, tensors: Payload, ctx: Any) -> tf.Tensor:
        return self._compressor.decompress(tensors[:-1], ctx) * tensors[-1]


def _cut(tensor: tf.Tensor, ranks: int) -> List[tf.Tensor]:
    flat, size = tf.reshape(tensor, [-1]), tensor.shape.num_elements() or 0
    count = min(ranks, size // SHORTEST_SLICE)
    if count <= 1:
        return [flat]
    return [flat[size * number // count : size * (number + 1) // count] for number in range(count)]


def _join(slices: Sequence[tf.Tensor], like: tf.Tensor) -> tf.Tensor:
    joined = tf.reshape(tf.concat([tf.reshape(each, [-1]) for each in slices], 0), tf.shape(like))
    joined.set_shape(like.shape)
    return joined


def _pack(payload: Payload) -> tf.Tensor:
    """Each tensor's shape and then its values, as bytes."""
    pieces = [tf.zeros([0], tf.uint8)]
    for tensor in map(tf.convert_to_tensor, payload):
        if tensor.shape.rank is None:
            raise UsageError(f"Alltoall needs to know how many axes {tensor.name} has.")
        values = tf.cast(tensor, tf.uint8) if tensor.dtype == tf.bool else tensor
        pieces += [
            tf.reshape(tf.bitcast(each, tf.uint8), [-1]) for each in (tf.shape(tensor), values)
        ]
    return tf.concat(pieces, 0)


def _unpack(raw: tf.Tensor, likes: Sequence[Payload]) -> List[Payload]:
    """Reads one payload after another. `likes` give their types and numbers of axes."""
    offset = tf.constant(0)

    def take(count: Any, dtype: tf.DType) -> tf.Tensor:
        nonlocal offset
        start, offset = offset, offset + count * dtype.size
        if dtype == tf.bool:
            return tf.cast(raw[start:offset], tf.bool)
        shape = [count, dtype.size] if dtype.size > 1 else [count]
        return tf.bitcast(tf.reshape(raw[start:offset], shape), dtype)

    def take_like(like: tf.Tensor) -> tf.Tensor:
        shape = take(like.shape.rank, tf.int32)
        return tf.reshape(take(tf.reduce_prod(shape), like.dtype.base_dtype), shape)

    return [[take_like(tf.convert_to_tensor(like)) for like in payload] for payload in likes]
