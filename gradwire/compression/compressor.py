"""The base class of all compressors, and that of the ones with a compiled codec."""

import functools
import operator
from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.graphs import HOST


class Compressor:
    """Turns a tensor into a smaller payload, and back. Subclass it with plain TensorFlow ops.

    Args:
        average: whether the aggregate is divided by the number of ranks.
        tensors_size_are_same: whether every rank's payload has the same shapes. If not,
            `Allgather` sends the shapes too.
    """

    average = True
    tensors_size_are_same = True

    def __init__(self, average: bool = True, tensors_size_are_same: bool = True) -> None:
        self.average = average
        self.tensors_size_are_same = tensors_size_are_same

    def compress(self, tensor: tf.Tensor, name: str) -> Tuple[Sequence[tf.Tensor], Any]:
        """Returns the tensors to send, and a context for `decompress` that is never sent."""
        raise NotImplementedError(f"{type(self).__name__} must define compress(tensor, name).")

    def decompress(self, tensors: Sequence[tf.Tensor], ctx: Any) -> tf.Tensor:
        """Rebuilds a tensor from any rank's payload and this rank's context."""
        raise NotImplementedError(f"{type(self).__name__} must define decompress(tensors, ctx).")

    def aggregate(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """Combines the ranks' decompressed tensors: by default, their sum in rank order."""
        # tf.add_n changes its order with the buffers that it can reuse, and so between ranks.
        return functools.reduce(operator.add, tensors)


class Codec(NamedTuple):
    """A kernel of cc_ops/codecs/registry.cc and its parameters."""

    name: str
    params: Tuple[float, ...] = ()
    summable_as: Optional[tf.DType] = None
    """The type in which payloads can be added up, if they can."""

    def max_bytes(self, size: int) -> int:
        return cc_ops.max_bytes(self.name, self.params, size)

    def encode(self, tensors: Sequence[tf.Tensor], wire: tf.DType, **options: Any) -> tf.Tensor:
        with tf.device(HOST):
            return cc_ops.load().gradwire_encode(
                tensors, self._params(), codec=self.name, wire=wire, **options
            )

    def decode(
        self, like: Sequence[tf.Tensor], payloads: tf.Tensor, **options: Any
    ) -> Tuple[List[tf.Tensor], tf.Tensor]:
        with tf.device(HOST):
            results, finite = cc_ops.load().gradwire_decode(
                like, self._params(), payloads, codec=self.name, **options
            )
        return results, finite

    def _params(self) -> tf.Tensor:
        return tf.constant(self.params, tf.float64, [len(self.params)])


class CompiledCompressor(Compressor):
    """A compressor whose work is done by a codec.

    With a built-in memory and communicator, whole buckets go through the codec and these methods
    are not called. They run the same kernels on one tensor, to mix with users' subclasses.
    """

    _usual_memory = "none"

    def _codec(self) -> Codec:
        raise NotImplementedError

    def _takes(self, dtype: tf.DType) -> bool:
        """Whether this type goes through the codec, as float32, or is sent as it is."""
        return bool(dtype.is_floating)

    def compress(self, tensor: tf.Tensor, name: str = "") -> Tuple[Sequence[tf.Tensor], Any]:
        tensor = tf.convert_to_tensor(tensor)
        if not self._takes(tensor.dtype):
            return [tensor], None
        codec = self._codec()
        wire = codec.summable_as or tf.uint8
        return [codec.encode([tf.cast(tensor, tf.float32)], wire, gamma=1.0)], tensor

    def decompress(self, tensors: Sequence[tf.Tensor], ctx: Any) -> tf.Tensor:
        (payload,) = tensors
        if ctx is None:
            return payload
        (result,), _ = self._codec().decode([tf.cast(ctx, tf.float32)], payload, factor=1.0)
        return tf.cast(result, ctx.dtype.base_dtype)
