"""PowerSGD (Vogels et al. 2019), and its error feedback."""

from typing import Dict, List, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compression.compressor import Compressor, Context
from gradwire.compression.engine import state
from gradwire.compression.engine.codecs import Bucket, Feedback
from gradwire.compression.engine.low_rank import LowRankCodec, factor_elements
from gradwire.compression.engine.plan import fusable
from gradwire.compression.engine.transaction import (
    Transaction,
    current_or_own,
    key_of,
    slot_of,
    store,
)
from gradwire.compression.memory import Memory
from gradwire.errors import UsageError

RANK = "compress_rank"


class PowerSGDCompressor(Compressor):
    """Sends two thin factors of each matrix, found by one step of power iteration.

    M is output channels (the last axis) by everything else. P is the ranks' sum of M Q, made
    orthonormal; Q becomes their mean of M' P; and D = P Q'. Vectors travel whole, and so do
    matrices whose factors would be no smaller: their D is the mean.

    Args:
        momentum_factor: m = momentum_factor * m + D, and the result is D + m, so the optimizer
            needs no momentum. 0 turns that off: no m is kept, and the result is D.
        world_size: if given, building the graph fails unless this many ranks take part.
        seed: of the Gaussian that Q starts from.

    Attributes:
        q_memory: joins it to its `PowerSGDMemory`, which sets the rank. Each Q is kept with the
            rest of the rank's state, and not in here.
    """

    usual_memory = "powersgd"

    def __init__(
        self, momentum_factor: float = 0.9, world_size: Optional[int] = None, *, seed: int = 0
    ) -> None:
        super().__init__()
        self.momentum_factor = arguments.decay("momentum_factor", momentum_factor)
        self.world_size = world_size
        self.seed = arguments.whole("seed", seed, 0, 2**63 - 1)
        self.q_memory: Dict[str, int] = {}

    @fusable
    def compress(self, tensor: tf.Tensor, name: str = "") -> Tuple[Sequence[tf.Tensor], tf.Tensor]:
        """Both sums happen in here, as in GRACE. The payload is empty, and the context is D."""
        tensor = tf.convert_to_tensor(tensor)
        with current_or_own("compress") as (transaction, is_own):
            wide, keys = [tf.cast(tensor, tf.float32)], [transaction.key_of_use(self, name)]
            deltas, finite = self.fused_codec().approximate(
                Bucket(wide, keys, 1.0, {}), transaction
            )
        transaction.agreed_flags.append(finite)
        if is_own:
            deltas, _ = state.commit(transaction.slots, [finite], deltas)
        return [], tf.cast(deltas[0], tensor.dtype.base_dtype)

    @fusable
    def decompress(self, tensors: Sequence[tf.Tensor], ctx: tf.Tensor) -> tf.Tensor:
        """D, without the momentum, which must stay out of the residual."""
        return ctx

    def fused_codec(self) -> LowRankCodec:
        rank = int(self.q_memory.get(RANK, 1))
        return LowRankCodec(self, rank, self.momentum_factor, self.seed, self.average)

    def finish_step(self, result: tf.Tensor, name: str, transaction: Transaction) -> tf.Tensor:
        wide = tf.cast(result, tf.float32)
        if self.momentum_factor:
            slot = slot_of(self, key_of(name), "momentum")
            momentum = self.momentum_factor * state.read(slot, wide) + wide
            with tf.control_dependencies([store({slot: momentum})]):
                wide = wide + momentum
        return wide * self.fused_codec().mean_to_result(transaction)


class PowerSGDMemory(Memory):
    """p = e + g is compressed, and then e = p - D, where D is all ranks' low-rank mean.

    A tensor that travels whole leaves no residual.

    Args:
        q_memory: the compressor's `q_memory`, through which it learns the rank. A communicator
            joins the two by itself.
        compress_rank: the number of columns of P and Q.
    """

    catalog_name = "powersgd"

    def __init__(self, q_memory: Optional[Dict[str, int]] = None, compress_rank: int = 1) -> None:
        if q_memory is not None and not isinstance(q_memory, dict):
            raise UsageError(
                f"q_memory is {q_memory!r}; it must be a PowerSGDCompressor's q_memory, or None. "
                "Give the rank as compress_rank=."
            )
        self.compress_rank = arguments.whole(RANK, compress_rank, 1, 2**31 - 1)
        self.q_memory = {} if q_memory is None else q_memory
        self.q_memory.setdefault(RANK, self.compress_rank)

    @fusable
    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        if tf.get_static_value(self._is_factored(tensor)) == 0:
            return tensor
        residual = state.read(slot_of(self, key_of(name), "residual"), tensor)
        return tf.cast(residual, tensor.dtype.base_dtype) + tensor

    @fusable
    def update(
        self,
        tensor: tf.Tensor,
        name: str,
        compressor: Compressor,
        tensor_compressed: Sequence[tf.Tensor],
        ctx: Context,
    ) -> List[tf.Operation]:
        is_factored = self._is_factored(tensor)
        if tf.get_static_value(is_factored) == 0:
            return []
        unsent = tensor - compressor.decompress(tensor_compressed, ctx)
        unsent *= tf.cast(is_factored, unsent.dtype)
        return [store({slot_of(self, key_of(name), "residual"): unsent})]

    def _is_factored(self, tensor: tf.Tensor) -> tf.Tensor:
        """As `Factoring` in cc_ops/kernels/low_rank.h decides it."""
        if tensor.shape.is_fully_defined():
            size, channels = tensor.shape.num_elements(), max([1, *tensor.shape.as_list()[-1:]])
        else:
            size = tf.size(tensor, out_type=tf.int64)
            channels = tf.maximum(tf.reduce_max(tf.shape(tensor, out_type=tf.int64)[-1:]), 1)
        return tf.convert_to_tensor(factor_elements(size, channels, self.compress_rank) < size)

    def fused_feedback(self) -> Feedback:
        return Feedback(self, keeps_residual=True)

    @classmethod
    def for_compressor(cls, compressor: Compressor) -> Memory:
        if not isinstance(compressor, PowerSGDCompressor):
            return cls()
        return cls(compressor.q_memory, compressor.q_memory.get(RANK, 1))

    def check_compressor(self, compressor: Compressor) -> None:
        if not isinstance(compressor, PowerSGDCompressor):
            return
        rank = compressor.q_memory.setdefault(RANK, self.compress_rank)
        if rank != self.compress_rank:
            raise UsageError(
                f"This PowerSGDCompressor already has a memory with compress_rank={rank}. Use a "
                f"new PowerSGDCompressor for compress_rank={self.compress_rank}."
            )
