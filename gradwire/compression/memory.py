"""Memories: what a rank carries from one step to the next about what it did not send."""

from typing import Any, List, Sequence

import tensorflow.compat.v1 as tf

from gradwire.compression import arguments, state
from gradwire.compression.compressor import Compressor
from gradwire.compression.transaction import Transaction
from gradwire.graphs import all_finite, per_graph


class Memory:
    """Corrects a tensor before it is compressed. Subclass it with plain TensorFlow ops.

    Variables that a subclass assigns to become the rank's own: they leave `GLOBAL_VARIABLES`,
    initialise themselves, keep their value through an overflow, and are saved by the checkpoint
    hook.
    """

    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        """Returns the tensor to compress."""
        raise NotImplementedError(f"{type(self).__name__} must define compensate(tensor, name).")

    def update(
        self,
        tensor: tf.Tensor,
        name: str,
        compressor: Compressor,
        tensor_compressed: Sequence[tf.Tensor],
        ctx: Any,
    ) -> List[tf.Operation]:
        """Returns the ops that record what was left out of the compensated `tensor`."""
        return []


class NoneMemory(Memory):
    """Remembers nothing."""

    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        return tensor


class ResidualMemory(Memory):
    """Error feedback: p = beta * e + gamma * g is compressed, and then e = p - C(p).

    With the defaults, what a rank has sent plus e is the sum of its gradients. e is float32.
    """

    def __init__(self, beta: float = 1.0, gamma: float = 1.0) -> None:
        self.beta = arguments.number("beta", beta, "a number from 0 to 1", lambda x: 0 <= x <= 1)
        self.gamma = arguments.positive("gamma", gamma)

    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        residual = tf.cast(state.read(self._slot(name), tensor), tensor.dtype.base_dtype)
        return self.beta * residual + self.gamma * tensor

    def update(
        self,
        tensor: tf.Tensor,
        name: str,
        compressor: Compressor,
        tensor_compressed: Sequence[tf.Tensor],
        ctx: Any,
    ) -> List[tf.Operation]:
        unsent = tensor - compressor.decompress(tensor_compressed, ctx)
        return [_store(self._slot(name), tf.cast(unsent, tf.float32))]

    def _slot(self, name: str) -> str:
        transaction = Transaction.current()
        key = transaction.key_for(name) if transaction else name
        return per_graph(state.RankState).slot(self, f"{key}/residual")


def _store(slot: str, value: tf.Tensor) -> tf.Operation:
    """Stages a value for the exchange being built, or commits it at once if there is none."""
    staged = state.stage(slot, value)
    with tf.control_dependencies([staged]):
        finite = all_finite([value])
    transaction = Transaction.current()
    if transaction is None:
        return state.commit([slot], [finite])[1].op
    transaction.slots.append(slot)
    transaction.local_flags.append(finite)
    return staged
