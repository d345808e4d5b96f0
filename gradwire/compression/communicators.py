"""Communicators: how payloads travel, and the `step` that ties the three parts together."""

import re
from typing import Any, Dict, List, Optional, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import Group, collective_name
from gradwire.compression import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.compressor import Compressor
from gradwire.compression.compressors.none import NoneCompressor
from gradwire.compression.engine import exchange, reducing, slices, traffic
from gradwire.compression.engine import per_tensor as general
from gradwire.compression.engine.transaction import (
    Finished,
    Item,
    Options,
    Transaction,
    current_or_own,
)
from gradwire.compression.memory import Memory
from gradwire.compression.pairing import check_pair, usual_memory
from gradwire.errors import UsageError
from gradwire.graphs import HOST, all_finite

_GATHERABLE = frozenset(
    {tf.uint8, tf.int8, tf.uint16, tf.int16, tf.int32, tf.int64}
    | {tf.float16, tf.float32, tf.float64, tf.bool}
)

Feedback = Dict[str, Any]


class Communicator:
    """Exchanges compressed tensors between ranks. A subclass defines `send_receive`.

    It holds no part of a graph, so it may be built before the model, copied, and used in several
    graphs.

    Args:
        compressor: a `Compressor`.
        memory: a `Memory`; by default the one that suits the compressor.
        world_size: if given, building the graph fails unless this many ranks take part.
        dense_steps: until this step, all tensors take a plain allreduce.
        dense_below: tensors with fewer elements always do.
        dense_names: and so do those whose name contains a match of this regular expression, or
            of one in this list.
    """

    world_size: Optional[int] = None
    dense_steps = 0
    dense_below = 0
    dense_names: Sequence[str] = ()

    def __init__(
        self,
        compressor: Compressor,
        memory: Optional[Memory] = None,
        world_size: Optional[int] = None,
        *,
        dense_steps: int = 0,
        dense_below: int = 0,
        dense_names: Union[str, Sequence[str]] = "",
    ) -> None:
        self.compressor = compressor
        self.memory = usual_memory(compressor) if memory is None else memory
        for part, method in ((self.compressor, "compress"), (self.memory, "compensate")):
            if isinstance(part, type) or not hasattr(part, method):
                raise TypeError(
                    f"{type(self).__name__} takes a Compressor and then a Memory, both as "
                    f"instances; got {part!r}."
                )
        self._check_parts()
        if world_size is not None:
            self.world_size = arguments.count("world_size", world_size)
        self.dense_steps = arguments.whole("dense_steps", dense_steps, 0)
        self.dense_below = arguments.whole("dense_below", dense_below, 0)
        self.dense_names = arguments.patterns("dense_names", dense_names)

    def send_receive(self, tensors: Sequence[tf.Tensor], ctx: Any) -> tf.Tensor:
        """Exchanges one tensor's payload, and returns the decompressed result of all ranks."""
        raise NotImplementedError(f"{type(self).__name__} must define send_receive(tensors, ctx).")

    def step(self, tensor: tf.Tensor, name: Optional[str] = None) -> tf.Tensor:
        """Compensates, compresses and exchanges one tensor. `name` keys its state."""
        transaction = Transaction.current()
        if transaction is None:
            self._refuse_single_tensors()
            options = Options(Group())
            return reducing.reduce_tensors(self, [tensor], name, options, self._step_in_turn)[0]
        return self._step_in_turn(tensor, name or "")

    def _check_parts(self) -> None:
        check_pair(self.compressor, self.memory)
        self._check_compressor()

    def _check_compressor(self) -> None:
        """Refuses one whose payloads cannot travel this way."""

    def _refuse_single_tensors(self) -> None:
        """Raises if it needs all gradients of a step at once."""

    def _exchange_all(
        self, items: Sequence[Item], options: Options, local: Sequence[tf.Tensor], step: Any
    ) -> traffic.Exchanged:
        return exchange.after_dense_steps(self, items, options, local, step)

    @staticmethod
    def _received_share(ranks: int) -> float:
        """The multiple of a whole payload that each rank receives."""
        return traffic.ring_share(ranks)

    def _keeps_dense(self, item: Item) -> bool:
        size = item.shape.num_elements()
        is_small = size is not None and size < self.dense_below
        return is_small or any(re.search(pattern, item.name) for pattern in self.dense_names)

    def _dense(self) -> "Communicator":
        return Allreduce(NoneCompressor())

    def _step_in_turn(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        transaction = Transaction.current()
        assert transaction is not None
        tensor = self.memory.compensate(tensor, name)
        payload, ctx = general.call_with_name(self.compressor.compress, tensor, name)
        updates = self.memory.update(tensor, name, self.compressor, payload, ctx)
        transaction.payloads.extend(map(tf.convert_to_tensor, payload))
        with tf.control_dependencies(tf.nest.flatten([] if updates is None else updates)):
            result = tf.identity(self.send_receive(payload, ctx))
        if isinstance(self.compressor, Compressor):
            return self.compressor._finish(result, name, transaction)
        return result


class Allreduce(Communicator):
    """Sums the payloads and decompresses once. Only for payloads that can be added up."""

    _gathers = False

    def _check_compressor(self) -> None:
        if not is_summable(self.compressor):
            name = type(self.compressor).__name__
            raise UsageError(
                f"Allreduce adds payloads up, and those of {name} cannot be added. Use "
                f"Allgather({name}(...), ...), which is communicator 'allgather'."
            )

    def send_receive(self, tensors: Sequence[tf.Tensor], ctx: Any) -> tf.Tensor:
        with current_or_own("send_receive") as (transaction, _):
            sums = [_wide_sum(tf.convert_to_tensor(each), transaction) for each in tensors]
            divisor = transaction.divisor(self.compressor.average)
        if isinstance(self.compressor, CompiledCompressor):
            # As on the fast path, where the division is not rounded to the payload's type.
            ((total, factor),) = sums
            return _times(_divide(self.compressor.decompress([total], ctx), divisor), factor)
        means = [_times(_divide(total, divisor), factor) for total, factor in sums]
        return self.compressor.decompress(means, ctx)

    def _exchange_bucket(
        self, tensors: List[tf.Tensor], keys: List[str], within: Transaction, feedback: Feedback
    ) -> Finished:
        codec: Any = self.compressor
        if codec._sums_by_itself:
            results, finite = codec._exchange_bucket(tensors, keys, within, **feedback)
            return results, finite
        payload, encoding = codec._encode(tensors, keys, codec._summable_as, within, **feedback)
        within.payloads.append(payload)
        like, scaling = [tensors], codec._scaling(within)

        def decode(total: tf.Tensor, factor: float) -> Finished:
            options = {**scaling, "factor": scaling["factor"] * factor}
            results, finite = codec._decode(like.pop(), encoding, total, **options)
            like.append(results)  # A decoder reuses the memory of tensors that nothing else needs.
            return results, finite

        return within.sum_and_finish(payload, collective_name(*keys), decode)


class Allgather(Communicator):
    """Gathers every rank's payload, decompresses each and aggregates them."""

    _gathers = True

    def _check_compressor(self) -> None:
        if getattr(self.compressor, "_sums_by_itself", False):
            name = type(self.compressor).__name__
            raise UsageError(
                f"{name} adds the ranks' factors up, and leaves {type(self).__name__} nothing to "
                f"move. Use Allreduce({name}(...), ...), which is communicator 'allreduce'."
            )

    def send_receive(self, tensors: Sequence[tf.Tensor], ctx: Any) -> tf.Tensor:
        with current_or_own("send_receive") as (transaction, _):
            parts = [self._gather(tf.convert_to_tensor(each), transaction) for each in tensors]
            results = [
                self.compressor.decompress([part[rank] for part in parts], ctx)
                for rank in range(transaction.group.size)
            ]
            divisor = transaction.divisor(self.compressor.average)
        dtype = results[0].dtype.base_dtype
        if dtype != tf.float16:
            return _divide(self.compressor.aggregate(results), divisor)
        # The sum may be too large for float16 where the mean is not.
        wide = [tf.cast(result, tf.float32) for result in results]
        return tf.cast(_divide(self.compressor.aggregate(wide), divisor), dtype)

    @staticmethod
    def _received_share(ranks: int) -> float:
        return ranks - 1

    def _exchange_bucket(
        self, tensors: List[tf.Tensor], keys: List[str], within: Transaction, feedback: Feedback
    ) -> Finished:
        codec: Any = self.compressor
        payload, encoding = codec._encode(tensors, keys, tf.uint8, within, **feedback)
        within.payloads.append(payload)
        payloads = self._join(within.group, payload, collective_name(*keys))
        options = {"count": within.group.size, **codec._scaling(within)}
        results, finite = codec._decode(tensors, encoding, payloads, **options)
        return results, finite

    def _join(self, group: Group, vector: tf.Tensor, name: str) -> tf.Tensor:
        return group.allgather(vector, name)

    def _gather(self, tensor: tf.Tensor, transaction: Transaction) -> List[tf.Tensor]:
        """Each rank's tensor, in that rank's shape."""
        group = transaction.group
        if group.size == 1:
            return [tensor]
        dtype = tensor.dtype.base_dtype
        flat = tf.reshape(tensor, [-1])
        if dtype in _GATHERABLE:
            joined = self._join(group, flat, transaction.next_collective())
        else:
            raw = tf.reshape(tf.bitcast(flat, tf.uint8), [-1])
            raw = self._join(group, raw, transaction.next_collective())
            joined = tf.bitcast(tf.reshape(raw, [-1, dtype.size]), dtype)
        if self.compressor.tensors_size_are_same or tensor.shape.rank == 0:
            return _split_evenly(joined, tensor, group.size)
        shapes = group.allgather(tf.shape(tensor)[None], transaction.next_collective())
        pieces = tf.split(joined, tf.reduce_prod(shapes, axis=1), num=group.size)
        return [tf.reshape(piece, shapes[rank]) for rank, piece in enumerate(pieces)]


class Broadcast(Allgather):
    """Gives the result of `Allgather`, by a broadcast from each rank in turn. It is no faster."""

    def _join(self, group: Group, vector: tf.Tensor, name: str) -> tf.Tensor:
        return group.broadcast_in_turn(vector, name)


class Alltoall(Allgather):
    """Moves under two payloads to each rank, however many ranks there are.

    Each rank owns a slice of every large tensor, and some small ones whole. It receives the others'
    compressed slices by alltoall, adds its own uncompressed, compresses the sum, and shares that by
    allgather. The memory of the owner keeps what this second compression leaves out.

    `send_receive` is `Allgather`'s, since a finished payload cannot be cut.
    """

    @staticmethod
    def _received_share(ranks: int) -> float:
        return traffic.ring_share(ranks)

    def _check_compressor(self) -> None:
        super()._check_compressor()
        if not self.compressor.average:
            name = type(self.compressor).__name__
            raise UsageError(
                f"Alltoall compresses sums, and {name} takes a vote or has average=False. Use "
                f"Allgather({name}(...), ...), which is communicator 'allgather'."
            )

    def _exchange_bucket(
        self, tensors: List[tf.Tensor], keys: List[str], within: Transaction, feedback: Feedback
    ) -> Finished:
        return slices.exchange_bucket(self.compressor, tensors, keys, within, feedback)

    def _step_in_turn(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        transaction = Transaction.current()
        assert transaction is not None
        compensated = self.memory.compensate(tensor, name)
        if isinstance(self.compressor, CompiledCompressor) and tensor.dtype == tf.float16:
            compensated = tf.cast(compensated, tf.float32)  # It must hold the ranks' sum.
        owed, sent, total = slices.exchange_tensor(self.compressor, compensated, transaction)
        if owed.dtype.base_dtype != tensor.dtype.base_dtype:
            owed, sent = tf.cast(owed - sent, tensor.dtype), tf.zeros_like(tensor)
        updates = self.memory.update(owed, name, _AsSent(), [sent], None)
        with tf.control_dependencies(tf.nest.flatten([] if updates is None else updates)):
            result = tf.identity(self.compressor.aggregate([total]))
        return _divide(result, transaction.divisor(True))


class _AsSent(Compressor):
    """Shows a memory the slices that were sent as one tensor."""

    def decompress(self, tensors: Sequence[tf.Tensor], ctx: Any) -> tf.Tensor:
        return tensors[0]


def is_summable(compressor: Compressor) -> bool:
    """Of a user's compressor, all that can be told is whether its payloads match in size."""
    if isinstance(compressor, CompiledCompressor):
        return compressor._summable_as is not None
    return bool(getattr(compressor, "tensors_size_are_same", True))


def _split_evenly(joined: tf.Tensor, mine: tf.Tensor, ranks: int) -> List[tf.Tensor]:
    even = tf.assert_equal(
        tf.size(joined),
        ranks * tf.size(mine),
        message="The ranks' payloads differ in size: pass tensors_size_are_same=False to "
        "Compressor.__init__.",
    )
    with tf.control_dependencies([even]):
        pieces = [tf.reshape(piece, tf.shape(mine)) for piece in tf.split(joined, ranks)]
    for piece in pieces:
        piece.set_shape(mine.shape)
    return pieces


def _wide_sum(tensor: tf.Tensor, transaction: Transaction) -> Tuple[tf.Tensor, Any]:
    """A total, and the factor that makes it the ranks' sum, if any."""
    name = transaction.next_collective()
    if tensor.dtype.base_dtype != tf.float16:
        return transaction.sum(tensor, name), None
    (total, factor), _ = transaction.sum_and_finish(
        tensor, name, lambda total, factor: ([total, tf.constant(factor)], all_finite([total]))
    )
    return total, factor


def _times(tensor: tf.Tensor, factor: Optional[tf.Tensor]) -> tf.Tensor:
    return tensor if factor is None else tensor * tf.cast(factor, tensor.dtype)


def _divide(tensor: tf.Tensor, divisor: int) -> tf.Tensor:
    if divisor == 1:
        return tensor
    # A divisor in plain sight would be turned into a reciprocal, which rounds differently.
    with tf.device(HOST):
        hidden = cc_ops.load().gradwire_opaque(tf.constant(divisor))
    return tensor / tf.cast(hidden, tensor.dtype)
