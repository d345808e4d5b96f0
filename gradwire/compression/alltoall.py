"""`Alltoall`, and how it cuts a tensor for a user's own parts.

The slices are those of cc_ops/kernels/slices.h, as on the fused path.
"""

from typing import List, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.compression.communicators import Allgather
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.compressor import Compressor, Context, codec_of
from gradwire.compression.engine.codecs import ByteCodec
from gradwire.compression.engine.per_tensor import call_with_name, divide
from gradwire.compression.engine.transaction import Transaction, headroom
from gradwire.compression.engine.transports import Sliced, first_owner
from gradwire.errors import UsageError
from gradwire.graphs import HOST
from gradwire.sparse import all_finite

SHORTEST_SLICE = 1024

Payload = Sequence[tf.Tensor]


class Alltoall(Allgather):
    """Moves under two payloads to each rank, however many ranks there are.

    Each rank owns a slice of every large tensor, and some small ones whole. It receives the others'
    compressed slices by alltoall, adds its own uncompressed, compresses the sum, and shares that by
    allgather. The memory of the owner keeps what this second compression leaves out.

    `send_receive` is `Allgather`'s, since a finished payload cannot be cut.
    """

    fused_transport = Sliced()

    def _check_compressor(self) -> None:
        super()._check_compressor()
        if not self.compressor.average:
            name = type(self.compressor).__name__
            raise UsageError(
                f"Alltoall compresses sums, and {name} takes a vote or has average=False. Use "
                f"Allgather({name}(...), ...), which is communicator 'allgather'."
            )

    def _step_in_turn(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        transaction = Transaction.current()
        assert transaction is not None
        compensated = self.memory.compensate(tensor, name)
        if isinstance(self.compressor, CompiledCompressor) and tensor.dtype == tf.float16:
            compensated = tf.cast(compensated, tf.float32)  # It must hold the ranks' sum.
        owed, sent, total = _exchange_slices(self.compressor, compensated, transaction)
        if owed.dtype.base_dtype != tensor.dtype.base_dtype:
            owed, sent = tf.cast(owed - sent, tensor.dtype), tf.zeros_like(tensor)
        updates = self.memory.update(owed, name, _AsSent(self.compressor), [sent], None)
        with tf.control_dependencies(tf.nest.flatten([] if updates is None else updates)):
            result = tf.identity(self.compressor.aggregate([total]))
        return divide(result, transaction.divisor(True))


class _AsSent(Compressor):
    """Shows a memory the slices that were sent as one tensor."""

    def __init__(self, compressor: Compressor) -> None:
        self.rounds_its_selection = getattr(compressor, "rounds_its_selection", False)

    def decompress(self, tensors: Sequence[tf.Tensor], ctx: Context) -> tf.Tensor:
        return tensors[0]


def _exchange_slices(
    compressor: Compressor, tensor: tf.Tensor, transaction: Transaction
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

    def compress_all(coder: Compressor, round_name: str) -> List[Tuple[Payload, Context]]:
        """Every slice, also where only the context is needed, so that all ranks build alike."""
        names = [f"{key} {round_name} {number}" for number in range(len(slices))]
        return [call_with_name(coder.compress, *pair) for pair in zip(slices, names)]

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


def _is_half(compressor: Compressor) -> bool:
    codec = codec_of(compressor)
    return isinstance(codec, ByteCodec) and codec.summable_as == tf.float16


class _WithHeadroom(Compressor):
    """Divides a sum that is too large for float16, as `Slices::Reduce` does."""

    def __init__(self, compressor: Compressor, ranks: int) -> None:
        self._compressor, self._headroom = compressor, headroom(ranks)

    def compress(self, tensor: tf.Tensor, name: str) -> Tuple[Payload, Context]:
        fits = all_finite([tf.cast(tensor, tf.float16)])
        factor = tf.cast(tf.where(fits, 1.0, self._headroom), tensor.dtype)
        payload, ctx = call_with_name(self._compressor.compress, tensor / factor, name)
        return [*payload, factor], ctx

    def decompress(self, tensors: Payload, ctx: Context) -> tf.Tensor:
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

    def take(count: Union[int, tf.Tensor], dtype: tf.DType) -> tf.Tensor:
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
