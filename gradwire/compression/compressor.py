"""The base class of all compressors."""

import functools
import operator
from typing import Any, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.compression.engine.codecs import ByteCodec, Codec
from gradwire.compression.engine.plan import fusable, is_fusable
from gradwire.compression.engine.transaction import Transaction

Context = Any
"""What `compress` hands to `decompress`. Each compressor has a type of its own for it."""


class Compressor:
    """Turns a tensor into a smaller payload, and back. Subclass it with plain TensorFlow ops.

    Args:
        average: whether the aggregate is divided by the number of ranks.
        tensors_size_are_same: whether every rank's payload has the same shapes. If not,
            `Allgather` sends the shapes too.

    Attributes:
        learning_rate_factor: what to multiply a learning rate by that suits Adam without
            compression. The built-in model functions apply it; no optimizer of yours is changed.
        usual_memory: the name of the memory that it gets if none is given, such as "residual".
    """

    average = True
    tensors_size_are_same = True
    learning_rate_factor = 1.0
    usual_memory = "none"

    def __init__(self, average: bool = True, tensors_size_are_same: bool = True) -> None:
        self.average = average
        self.tensors_size_are_same = tensors_size_are_same

    def compress(self, tensor: tf.Tensor, name: str) -> Tuple[Sequence[tf.Tensor], Context]:
        """Returns the tensors to send, and a context for `decompress` that is never sent."""
        raise NotImplementedError(f"{type(self).__name__} must define compress(tensor, name).")

    def decompress(self, tensors: Sequence[tf.Tensor], ctx: Context) -> tf.Tensor:
        """Rebuilds a tensor from any rank's payload and this rank's context."""
        raise NotImplementedError(f"{type(self).__name__} must define decompress(tensors, ctx).")

    @fusable
    def aggregate(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """Combines the ranks' decompressed tensors: by default, their sum in rank order."""
        # tf.add_n changes its order with the buffers that it can reuse, and so between ranks.
        return functools.reduce(operator.add, tensors)

    def fused_codec(self) -> Optional[Codec]:
        """The kernels behind a built-in compressor, with its present settings."""
        return None

    def finish_step(self, result: tf.Tensor, name: str, transaction: Transaction) -> tf.Tensor:
        """The last stage of `Communicator.step`, which the memory does not see."""
        return result


def codec_of(compressor: object) -> Optional[Codec]:
    """GRACE takes any object with a compressor's methods."""
    return compressor.fused_codec() if isinstance(compressor, Compressor) else None


def is_summable(compressor: object) -> bool:
    """Whether its payloads are known to add up. Those of a user's own method may not."""
    codec = codec_of(compressor)
    if isinstance(codec, ByteCodec) and not is_fusable(compressor, "compress", "decompress"):
        return False
    return codec is not None and codec.is_summable
