"""Communicators: how payloads travel, and the `step` that ties the three parts together."""

from typing import List, Optional, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.collectives.group import Group
from gradwire.compression.compiled import CompiledCompressor, NoneCompressor
from gradwire.compression.compressor import Compressor, Context, codec_of
from gradwire.compression.engine import eager, exchange, transports
from gradwire.compression.engine.codecs import ByteCodec
from gradwire.compression.engine.per_tensor import call_with_name, divide
from gradwire.compression.engine.plan import (
    DenseRule,
    ExchangePlan,
    Fused,
    TensorStep,
    fusable,
    is_fusable,
)
from gradwire.compression.engine.traffic import ExchangeResult, no_traffic, ring_share
from gradwire.compression.engine.transaction import (
    ExchangeOptions,
    Factor,
    Item,
    Transaction,
    current_or_own,
)
from gradwire.compression.memory import Memory, NoneMemory, check_pair, usual_memory
from gradwire.errors import UsageError, warn
from gradwire.rank_state import rank_state
from gradwire.sparse import Gradient, all_finite, checked, is_sparse, shape_of, times, values_of

_GATHERABLE = frozenset(
    {tf.uint8, tf.int8, tf.uint16, tf.int16, tf.int32, tf.int64}
    | {tf.float16, tf.float32, tf.float64, tf.bool}
)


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
    fused_transport: Optional[transports.Transport] = None
    """How a built-in communicator moves a bucket."""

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

    def send_receive(self, tensors: Sequence[tf.Tensor], ctx: Context) -> tf.Tensor:
        """Exchanges one tensor's payload, and returns the decompressed result of all ranks."""
        raise NotImplementedError(f"{type(self).__name__} must define send_receive(tensors, ctx).")

    @fusable
    def step(self, tensor: tf.Tensor, name: Optional[str] = None) -> tf.Tensor:
        """Compensates, compresses and exchanges one tensor. `name` keys its state."""
        if Transaction.current() is not None:
            return self._step_in_turn(tensor, name or "")
        self.refuse_single_tensors()
        return reduce_tensors(self, [tensor], name, ExchangeOptions(Group()), self._step_in_turn)[0]

    def reduce_items(
        self,
        items: Sequence[Item],
        options: ExchangeOptions,
        local: Sequence[Gradient] = (),
        step: Optional[TensorStep] = None,
    ) -> ExchangeResult:
        """`exchange_items`, unless they are gradients that a job exchanges itself."""
        take, tensors = rank_state().take_exchange, [item.tensor for item in items]
        if take is None or not take(self, tensors):
            return self.exchange_items(items, options, local, step)
        is_sum = not options.average and getattr(self.compressor, "average", True)
        factor = options.prescale * options.postscale * (options.group.size if is_sum else 1)
        results = [*(times(tensor, factor) for tensor in tensors), *local]
        return ExchangeResult(results, all_finite(map(values_of, results)), no_traffic())

    def exchange_items(
        self,
        items: Sequence[Item],
        options: ExchangeOptions,
        local: Sequence[Gradient] = (),
        step: Optional[TensorStep] = None,
    ) -> ExchangeResult:
        """Reduces `items` over the group. The results are theirs, in order, and then `local`.

        Args:
            local: tensors that stay on this rank, but whose overflow counts too.
            step: what the per-tensor path calls, if not `self.step`.
        """
        self._check_use(options.group)
        plan, dense = self._plan(step), self._dense_rule()
        return exchange.exchange(plan, dense, items, self._routed(options), local)

    def describe(self) -> str:
        """As it might have been written."""
        ratio = getattr(self.compressor, "compress_ratio", None)
        setting = f"({ratio:g})" if isinstance(ratio, float) else ""
        compressor, memory = type(self.compressor).__name__, type(self.memory).__name__
        return f"{type(self).__name__}({compressor}{setting}, {memory})"

    def weight_in(self, group: Group) -> float:
        """What it multiplies this rank's tensors by before the memory sees them."""
        return 1.0

    def fused_plan(self) -> Optional[Fused]:
        """What the kernels do in place of the parts' methods; None if one of those is a user's."""
        if not (
            is_fusable(self.memory, "compensate", "update")
            and is_fusable(self.compressor, "compress", "decompress", "aggregate")
            and is_fusable(self, "step", "send_receive")
        ):
            return None
        feedback, codec = self.memory.fused_feedback(), self.compressor.fused_codec()
        if feedback is None or codec is None or self.fused_transport is None:
            return None
        return Fused(feedback, codec, self.fused_transport)

    def changes_nothing(self, group: Group) -> bool:
        """Whether an exchange would do no more than add up a table's repeated rows."""
        self._check_use(group)
        is_exact = (type(self.compressor), type(self.memory)) == (NoneCompressor, NoneMemory)
        is_plain = type(self) in (Allreduce, Allgather) and self.fused_plan() is not None
        return group.size == 1 and is_exact and is_plain

    def refuse_single_tensors(self) -> None:
        """Raises if it needs all gradients of a step at once."""

    def _routed(self, options: ExchangeOptions) -> ExchangeOptions:
        """Sums stay with Horovod, which has rings, NCCL and `join` for them."""
        gathers = self.fused_transport is not None and self.fused_transport.gathers
        return options._replace(group=options.group.by_messages()) if gathers else options

    def _dense_rule(self) -> DenseRule:
        plan = uncompressed()._plan()
        return DenseRule(plan, self.dense_steps, self.dense_below, self.dense_names)

    def _plan(self, step: Optional[TensorStep] = None) -> ExchangePlan:
        return ExchangePlan(
            f"{type(self).__name__} with {type(self.compressor).__name__}",
            self.fused_plan(),
            step or self.step,
            getattr(self.compressor, "average", True),
            self.fused_transport.received_share if self.fused_transport else ring_share,
        )

    def _check_use(self, group: Group) -> None:
        if tf.executing_eagerly():
            raise UsageError(
                "A tf.train.Optimizer takes grace= in graph mode only. In eager mode, use "
                "DistributedGradientTape or a Keras optimizer."
            )
        self._check_parts()  # A part may have been replaced since it was made.
        for part in (self, self.compressor, self.memory):
            stated = getattr(part, "world_size", None)
            if stated is not None and stated != group.size:
                raise UsageError(
                    f"{type(part).__name__} has world_size={stated}, but {group.size} rank(s) take "
                    f"part. Pass {group.size}, or leave world_size out."
                )

    def _check_parts(self) -> None:
        check_pair(self.compressor, self.memory)
        self._check_compressor()

    def _check_compressor(self) -> None:
        """Refuses one whose payloads cannot travel this way."""

    def _step_in_turn(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        transaction = Transaction.current()
        assert transaction is not None
        tensor = self.memory.compensate(tensor, name)
        payload, ctx = call_with_name(self.compressor.compress, tensor, name)
        updates = self.memory.update(tensor, name, self.compressor, payload, ctx)
        transaction.payloads.extend(map(tf.convert_to_tensor, payload))
        with tf.control_dependencies(tf.nest.flatten([] if updates is None else updates)):
            result = tf.identity(self.send_receive(payload, ctx))
        if isinstance(self.compressor, Compressor):
            return self.compressor.finish_step(result, name, transaction)
        return result


class Allreduce(Communicator):
    """Sums the payloads and decompresses once. Only for payloads that can be added up."""

    fused_transport = transports.Summed()

    def _check_compressor(self) -> None:
        # Of a user's compressor, all that can be told is whether its payloads match in size.
        match = getattr(self.compressor, "tensors_size_are_same", True)
        codec = codec_of(self.compressor)
        if not (codec.is_summable if codec else match):
            name = type(self.compressor).__name__
            raise UsageError(
                f"Allreduce adds payloads up, and those of {name} cannot be added. Use "
                f"Allgather({name}(...), ...), which is communicator 'allgather'."
            )

    @fusable
    def send_receive(self, tensors: Sequence[tf.Tensor], ctx: Context) -> tf.Tensor:
        with current_or_own("send_receive") as (transaction, _):
            sums = [_wide_sum(tf.convert_to_tensor(each), transaction) for each in tensors]
            divisor = transaction.divisor(self.compressor.average)
        if isinstance(self.compressor, CompiledCompressor):
            # As on the fused path, where the division is not rounded to the payload's type.
            ((total, factor),) = sums
            return times(divide(self.compressor.decompress([total], ctx), divisor), factor)
        means = [times(divide(total, divisor), factor) for total, factor in sums]
        return self.compressor.decompress(means, ctx)


class Allgather(Communicator):
    """Gathers every rank's payload, decompresses each and aggregates them."""

    fused_transport: transports.Gathered = transports.Gathered()

    def _check_compressor(self) -> None:
        codec = codec_of(self.compressor)
        if codec is not None and not isinstance(codec, ByteCodec):
            name = type(self.compressor).__name__
            raise UsageError(
                f"{name} adds the ranks' factors up, and leaves {type(self).__name__} nothing to "
                f"move. Use Allreduce({name}(...), ...), which is communicator 'allreduce'."
            )

    @fusable
    def send_receive(self, tensors: Sequence[tf.Tensor], ctx: Context) -> tf.Tensor:
        with current_or_own("send_receive") as (transaction, _):
            parts = [self._gather(tf.convert_to_tensor(each), transaction) for each in tensors]
            results = [
                self.compressor.decompress([part[rank] for part in parts], ctx)
                for rank in range(transaction.group.size)
            ]
            divisor = transaction.divisor(self.compressor.average)
        dtype = results[0].dtype.base_dtype
        if dtype != tf.float16:
            return divide(self.compressor.aggregate(results), divisor)
        # The sum may be too large for float16 where the mean is not.
        wide = [tf.cast(result, tf.float32) for result in results]
        return tf.cast(divide(self.compressor.aggregate(wide), divisor), dtype)

    def _gather(self, tensor: tf.Tensor, transaction: Transaction) -> List[tf.Tensor]:
        """Each rank's tensor, in that rank's shape."""
        group = transaction.group
        if group.size == 1:
            return [tensor]
        dtype = tensor.dtype.base_dtype
        flat = tf.reshape(tensor, [-1])
        if dtype in _GATHERABLE:
            joined = group.allgather(flat, transaction.next_collective())
        else:
            raw = tf.reshape(tf.bitcast(flat, tf.uint8), [-1])
            raw = group.allgather(raw, transaction.next_collective())
            joined = tf.bitcast(tf.reshape(raw, [-1, dtype.size]), dtype)
        if self.compressor.tensors_size_are_same or tensor.shape.rank == 0:
            return _split_evenly(joined, tensor, group.size)
        shapes = group.allgather(tf.shape(tensor)[None], transaction.next_collective())
        pieces = tf.split(joined, tf.reduce_prod(shapes, axis=1), num=group.size)
        return [tf.reshape(piece, shapes[rank]) for rank, piece in enumerate(pieces)]


class Broadcast(Allgather):
    """GRACE's other name for it: each rank sends its payload to all others."""


@eager.not_converted
def reduce_tensors(
    grc: Communicator,
    tensors: Sequence[Gradient],
    name: Optional[str],
    options: ExchangeOptions,
    step: Optional[TensorStep] = None,
) -> List[Gradient]:
    """One exchange of tensors that are not an optimizer's, in any execution mode."""

    def build(items: Sequence[Item], options: ExchangeOptions) -> List[Gradient]:
        return grc.reduce_items(items, options, step=step).results

    tensors = [checked(each) if is_sparse(each) else tf.convert_to_tensor(each) for each in tensors]
    if name is None and tf.executing_eagerly():
        name = _name_by_shapes(tensors, grc.memory)
    names = [name and f"{name} {place}" for place in range(len(tensors))]
    items = [
        exchange.make_item(grc.memory, tensor, own_name)
        for tensor, own_name in zip(tensors, [name] if len(tensors) == 1 else names)
    ]
    results = eager.run(grc, build, items, options, step is None)
    return [_with_gradient(item, result, options) for item, result in zip(items, results)]


def uncompressed() -> Communicator:
    return Allreduce(NoneCompressor())


def _name_by_shapes(tensors: Sequence[Gradient], memory: Memory) -> str:
    name = "unnamed " + ", ".join(f"{each.dtype.name} {shape_of(each)}" for each in tensors)
    if not isinstance(memory, NoneMemory):
        warn(
            "In eager mode a tensor without a name is known by its shape and type alone, so "
            f"all that are {name} share one memory. Pass a name for each.",
            stacklevel=3,
        )
    return name


def _with_gradient(item: Item, result: Gradient, options: ExchangeOptions) -> Gradient:
    """As in Horovod, the gradient is reduced as the tensor was. It is not compressed."""
    if is_sparse(result) or not result.dtype.is_floating:
        return result

    def backward(gradient: Gradient) -> tf.Tensor:
        dense, name = tf.convert_to_tensor(gradient), f"gradient of {item.key}"
        return reduce_tensors(uncompressed(), [dense], name, options)[0]

    constant = tf.stop_gradient(result)
    return tf.custom_gradient(lambda _: (constant, backward))(item.tensor)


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


def _wide_sum(tensor: tf.Tensor, transaction: Transaction) -> Tuple[tf.Tensor, Factor]:
    """A total, and the factor that makes it the ranks' sum."""
    name = transaction.next_collective()
    if tensor.dtype.base_dtype != tf.float16:
        return transaction.sum(tensor, name), 1.0
    (total, factor), _ = transaction.sum_and_finish(
        tensor, name, lambda total, factor: ([total, tf.constant(factor)], all_finite([total]))
    )
    return total, factor
