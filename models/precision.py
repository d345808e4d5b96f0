"""Mixed precision with float32 master weights, for any network."""

from typing import NamedTuple

import tensorflow.compat.v1 as tf

from gradwire.arguments import require_choice
from gradwire.graphs import has_gpu

PRECISIONS = ("fp32", "fp16")


class Precision(NamedTuple):
    """The type that values are rounded to, and the type that arithmetic is done in.

    A network keeps its variables in float32, passes its input, its weights and each layer's output
    through `cast`, and casts its logits back to float32.
    """

    storage: tf.DType
    arithmetic: tf.DType

    def cast(self, tensor: tf.Tensor) -> tf.Tensor:
        """Rounds to the storage type. The gradient takes the same casts, so it is rounded too."""
        return tf.cast(tf.cast(tensor, self.storage), self.arithmetic)


FLOAT32 = Precision(tf.float32, tf.float32)
FLOAT16 = Precision(tf.float16, tf.float16)
EMULATED_FLOAT16 = Precision(tf.float16, tf.float32)
"""Overflows and underflows like float16, without the very slow float16 kernels of a CPU."""


def precision_named(name: str) -> Precision:
    """The way to compute in `fp32` or `fp16` on this host."""
    require_choice("precision", name, PRECISIONS)
    if name == "fp32":
        return FLOAT32
    return FLOAT16 if has_gpu() else EMULATED_FLOAT16
