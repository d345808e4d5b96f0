"""The base class of all compressors."""

import functools
import operator
from typing import Any, Sequence, Tuple

import tensorflow.compat.v1 as tf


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
    _sums_by_itself = False
    """Whether it runs its own allreduces, so that a communicator has nothing left to move."""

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

    def _finish(self, result: tf.Tensor, name: str, transaction: Any) -> tf.Tensor:
        """The last stage of a step on the general path, which the memory does not see."""
        return result

    def _own_memory(self) -> Any:
        """A new memory of the only built-in kind that this compressor works with, if so."""
        return None
