"""The error feedback of PowerSGD (Vogels et al. 2019)."""

from typing import Any, Dict, List, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire.compression import arguments
from gradwire.compression.compressor import Compressor
from gradwire.compression.engine import state
from gradwire.compression.engine.transaction import Transaction, key_of, slot_of, store
from gradwire.compression.memory import Fused, Memory
from gradwire.errors import UsageError

RANK = "compress_rank"


def factor_elements(size: Any, channels: Any, rank: int) -> Any:
    """Those of P and Q together, for numbers or tensors. `channels` is at least 1."""
    return rank * (size // channels + channels)


class PowerSGDMemory(Memory):
    """p = e + g is compressed, and then e = p - D, where D is all ranks' low-rank mean.

    A tensor that travels whole leaves no residual.

    Args:
        q_memory: the compressor's `q_memory`, through which it learns the rank. A communicator
            joins the two by itself.
        compress_rank: the number of columns of P and Q.
    """

    _key = "powersgd"

    def __init__(self, q_memory: Optional[Dict[str, Any]] = None, compress_rank: int = 1) -> None:
        if q_memory is not None and not isinstance(q_memory, dict):
            raise UsageError(
                f"q_memory is {q_memory!r}; it must be a PowerSGDCompressor's q_memory, or None. "
                "Give the rank as compress_rank=."
            )
        self.compress_rank = arguments.whole(RANK, compress_rank, 1, 2**31 - 1)
        self.q_memory = {} if q_memory is None else q_memory
        self.q_memory.setdefault(RANK, self.compress_rank)

    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        if tf.get_static_value(self._is_factored(tensor)) == 0:
            return tensor
        residual = state.read(slot_of(self, key_of(name), "residual"), tensor)
        return tf.cast(residual, tensor.dtype.base_dtype) + tensor

    def update(
        self,
        tensor: tf.Tensor,
        name: str,
        compressor: Compressor,
        tensor_compressed: Sequence[tf.Tensor],
        ctx: Any,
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

    def _fuse(self, tensors: List[tf.Tensor], keys: Sequence[str], within: Transaction) -> Fused:
        residuals = within.staged_slots(self, keys, "residual")
        return tensors, {"gamma": within.options.prescale, "residuals": residuals}

    def _check_partner(self, compressor: Any) -> None:
        rank = compressor.q_memory.setdefault(RANK, self.compress_rank)
        if rank != self.compress_rank:
            raise UsageError(
                f"This PowerSGDCompressor already has a memory with compress_rank={rank}. Use a "
                f"new PowerSGDCompressor for compress_rank={self.compress_rank}."
            )
