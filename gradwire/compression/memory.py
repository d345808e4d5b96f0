"""Memories: what a rank carries from one step to the next about what it did not send."""

from typing import List, Optional, Sequence, Type, cast

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compression.catalog import MEMORIES
from gradwire.compression.compressor import Compressor, Context, codec_of
from gradwire.compression.engine import state
from gradwire.compression.engine.codecs import Feedback
from gradwire.compression.engine.plan import fusable
from gradwire.compression.engine.transaction import key_of, slot_of, store
from gradwire.errors import UsageError

_FOR_ANY_COMPRESSOR = {"none", "residual"}


class Memory:
    """Corrects a tensor before it is compressed. Subclass it with plain TensorFlow ops.

    Variables that a subclass assigns to become the rank's own: they leave `GLOBAL_VARIABLES`,
    initialise themselves, keep their value through an overflow, and are saved by the checkpoint
    hook.
    """

    catalog_name: Optional[str] = None
    """A built-in memory's name in `grace_from_params`."""

    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        """Returns the tensor to compress."""
        raise NotImplementedError(f"{type(self).__name__} must define compensate(tensor, name).")

    @fusable
    def update(
        self,
        tensor: tf.Tensor,
        name: str,
        compressor: Compressor,
        tensor_compressed: Sequence[tf.Tensor],
        ctx: Context,
    ) -> List[tf.Operation]:
        """Returns the ops that record what was left out of the compensated `tensor`."""
        return []

    def fused_feedback(self) -> Optional[Feedback]:
        """What the kernels do for a built-in memory, with its present settings."""
        return None

    @classmethod
    def for_compressor(cls, compressor: Compressor) -> "Memory":
        """A new memory whose settings match the compressor's."""
        return cls()

    def check_compressor(self, compressor: Compressor) -> None:
        """Refuses a compressor of the right kind whose settings do not match."""


class NoneMemory(Memory):
    """Remembers nothing."""

    catalog_name = "none"

    @fusable
    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        return tensor

    def fused_feedback(self) -> Feedback:
        return Feedback(self)


class ResidualMemory(Memory):
    """Error feedback: p = beta * e + gamma * g is compressed, and then e = p - C(p).

    With the defaults, what a rank has sent plus e is the sum of its gradients. e is float32.
    """

    catalog_name = "residual"

    def __init__(self, beta: float = 1.0, gamma: float = 1.0) -> None:
        self.beta = arguments.share("beta", beta)
        self.gamma = arguments.positive("gamma", gamma)

    @fusable
    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        residual = state.read(slot_of(self, key_of(name), "residual"), tensor)
        return self.beta * tf.cast(residual, tensor.dtype.base_dtype) + self.gamma * tensor

    @fusable
    def update(
        self,
        tensor: tf.Tensor,
        name: str,
        compressor: Compressor,
        tensor_compressed: Sequence[tf.Tensor],
        ctx: Context,
    ) -> List[tf.Operation]:
        unsent = tensor - compressor.decompress(tensor_compressed, ctx)
        return [store({slot_of(self, key_of(name), "residual"): unsent})]

    def fused_feedback(self) -> Feedback:
        return Feedback(self, keeps_residual=True, beta=self.beta, gamma=self.gamma)


def usual_memory(compressor: Compressor) -> Memory:
    name = compressor.usual_memory if isinstance(compressor, Compressor) else "none"
    if name not in MEMORIES:
        raise UsageError(
            f"{type(compressor).__name__}.usual_memory is {name!r}; it must be one of "
            f"{', '.join(MEMORIES)}."
        )
    return cast(Type[Memory], MEMORIES[name].load()).for_compressor(compressor)


def check_pair(compressor: Compressor, memory: Memory) -> None:
    """Users' own parts go with anything. Among the built-in ones, some exist only as a pair."""
    if (
        not isinstance(memory, Memory)
        or memory.catalog_name is None
        or codec_of(compressor) is None
    ):
        return
    wanted = compressor.usual_memory
    if memory.catalog_name == wanted:
        memory.check_compressor(compressor)
    elif not {memory.catalog_name, wanted} <= _FOR_ANY_COMPRESSOR:
        raise UsageError(
            f"{type(compressor).__name__} does not work with {type(memory).__name__}. Use "
            f"{type(usual_memory(compressor)).__name__}, which is memory {wanted!r}."
        )
