"""Memories: what a rank carries from one step to the next about what it did not send."""

from typing import Any, Dict, List, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.compression import arguments
from gradwire.compression.compressor import Compressor
from gradwire.compression.engine import state
from gradwire.compression.engine.transaction import Transaction, key_of, slot_of, store

Fused = Tuple[List[tf.Tensor], Dict[str, Any]]


class Memory:
    """Corrects a tensor before it is compressed. Subclass it with plain TensorFlow ops.

    Variables that a subclass assigns to become the rank's own: they leave `GLOBAL_VARIABLES`,
    initialise themselves, keep their value through an overflow, and are saved by the checkpoint
    hook.
    """

    _key: Optional[str] = None
    """A built-in memory's name in `grace_from_params`."""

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

    def _fuse(self, tensors: List[tf.Tensor], keys: Sequence[str], within: Transaction) -> Fused:
        """The encoder's inputs and arguments that do this memory's work for a bucket."""
        return tensors, {"gamma": within.options.prescale}

    def _check_partner(self, compressor: Any) -> None:
        """Refuses a compressor of the right kind whose settings do not match."""


class NoneMemory(Memory):
    """Remembers nothing."""

    _key = "none"

    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        return tensor


class ResidualMemory(Memory):
    """Error feedback: p = beta * e + gamma * g is compressed, and then e = p - C(p).

    With the defaults, what a rank has sent plus e is the sum of its gradients. e is float32.
    """

    _key = "residual"

    def __init__(self, beta: float = 1.0, gamma: float = 1.0) -> None:
        self.beta = arguments.share("beta", beta)
        self.gamma = arguments.positive("gamma", gamma)

    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        residual = state.read(slot_of(self, key_of(name), "residual"), tensor)
        return self.beta * tf.cast(residual, tensor.dtype.base_dtype) + self.gamma * tensor

    def update(
        self,
        tensor: tf.Tensor,
        name: str,
        compressor: Compressor,
        tensor_compressed: Sequence[tf.Tensor],
        ctx: Any,
    ) -> List[tf.Operation]:
        unsent = tensor - compressor.decompress(tensor_compressed, ctx)
        return [store({slot_of(self, key_of(name), "residual"): unsent})]

    def _fuse(self, tensors: List[tf.Tensor], keys: Sequence[str], within: Transaction) -> Fused:
        return tensors, {
            "gamma": self.gamma * within.options.prescale,
            "beta": self.beta,
            "residuals": within.staged_slots(self, keys, "residual"),
        }
