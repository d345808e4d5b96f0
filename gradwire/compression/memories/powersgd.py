"""The error feedback of PowerSGD (Vogels et al. 2019)."""

from typing import Dict, List, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compression.compressor import Compressor, Context
from gradwire.compression.compressors.powersgd import RANK, PowerSGDCompressor
from gradwire.compression.engine import state
from gradwire.compression.engine.codecs import Feedback
from gradwire.compression.engine.low_rank import factor_elements
from gradwire.compression.engine.plan import fusable
from gradwire.compression.engine.transaction import key_of, slot_of, store
from gradwire.compression.memory import Memory
from gradwire.errors import UsageError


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
