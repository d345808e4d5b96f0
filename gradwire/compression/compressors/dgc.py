"""Deep Gradient Compression (Lin et al. 2018): top-k, with momentum correction in its memory."""

import math
from typing import Dict, List, Optional, Sequence, Union

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.collectives.group import collective_name
from gradwire.compression.compiled import RatioCompressor
from gradwire.compression.compressor import Compressor, Context
from gradwire.compression.engine import state
from gradwire.compression.engine.codecs import ByteCodec, Feedback
from gradwire.compression.engine.plan import fusable
from gradwire.compression.engine.transaction import (
    Transaction,
    current_or_own,
    key_of,
    slot_of,
    store,
)
from gradwire.compression.memory import Memory


class DgcCompressor(RatioCompressor):
    """Top-k of `DgcMemory`'s accumulated momentum. `ratio_warmup_steps` gives the paper's warm-up.

    The paper estimates the cut-off from a sample. Here the sample only speeds up an exact choice.
    """

    _codec = ByteCodec("topk")
    usual_memory = "dgc"


class DgcMemory(Memory):
    """u = momentum * u + g, and v = v + u is compressed. Both are cleared where v is sent.

    The momentum is in here, so the optimizer needs none.

    Args:
        gradient_clipping: a number limits each gradient's norm to that number over the root of
            the rank count, as the paper does. True is GRACE's rule: it limits each element to the
            root of the ranks' mean squared norm, which costs a small allreduce.
        world_size: if given, building the graph fails unless this many ranks take part.
    """

    catalog_name = "dgc"

    def __init__(
        self,
        momentum: float = 0.9,
        gradient_clipping: Union[bool, float] = False,
        world_size: Optional[int] = None,
    ) -> None:
        self.momentum = arguments.share("momentum", momentum)
        self.gradient_clipping = gradient_clipping
        if gradient_clipping and gradient_clipping is not True:
            self.gradient_clipping = arguments.positive("gradient_clipping", gradient_clipping)
        self.world_size = world_size
        self._momenta: Dict[str, tf.Tensor] = {}
        """Each on its way from `compensate` to `update`."""

    @fusable
    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        key, gradient = key_of(name), tf.cast(tensor, tf.float32)
        if self.gradient_clipping:
            with current_or_own("clip") as (transaction, _):
                (gradient,) = self._clip([gradient], [key], transaction)
        momentum = self.momentum * state.read(slot_of(self, key, "momentum"), tensor) + gradient
        self._momenta[key] = momentum
        total = state.read(slot_of(self, key, "residual"), tensor) + momentum
        return tf.cast(total, tensor.dtype.base_dtype)

    @fusable
    def update(
        self,
        tensor: tf.Tensor,
        name: str,
        compressor: Compressor,
        tensor_compressed: Sequence[tf.Tensor],
        ctx: Context,
    ) -> List[tf.Operation]:
        key = key_of(name)
        sent = compressor.decompress(tensor_compressed, ctx)
        is_unsent = tf.cast(tf.equal(sent, 0), tf.float32)
        residual = is_unsent * tf.cast(tensor, tf.float32)
        if getattr(compressor, "rounds_its_selection", False):
            residual = tf.cast(tensor - sent, tf.float32)
        kept = {"momentum": is_unsent * self._momenta.pop(key), "residual": residual}
        return [store({slot_of(self, key, kind): value for kind, value in kept.items()})]

    def fused_feedback(self) -> Feedback:
        clip = self._clip if self.gradient_clipping else None
        return Feedback(self, keeps_residual=True, momentum=self.momentum, clip=clip)

    def _clip(
        self, tensors: List[tf.Tensor], keys: Sequence[str], transaction: Transaction
    ) -> List[tf.Tensor]:
        """An Inf or NaN makes its tensor NaN, so that clipping cannot hide an overflow."""
        ranks = transaction.group.size
        squares = tf.stack([2 * tf.nn.l2_loss(tensor) for tensor in tensors])
        if self.gradient_clipping is not True:
            limit = self.gradient_clipping / math.sqrt(ranks)
            factors = tf.unstack(limit / tf.maximum(tf.sqrt(squares), limit))
            return [tensor * factor for tensor, factor in zip(tensors, factors)]
        limits = tf.sqrt(transaction.sum(squares, collective_name("norms", *keys)) / ranks)
        return [
            tf.clip_by_value(tensor, -limit, limit) + (limit - limit)
            for tensor, limit in zip(tensors, tf.unstack(limits))
        ]
