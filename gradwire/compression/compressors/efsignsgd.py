"""signSGD with error feedback (Karimireddy et al. 2019)."""

from dataclasses import replace
from typing import Sequence

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec
from gradwire.compression.engine.plan import fusable


class EFSignSGDCompressor(CompiledCompressor):
    """Sends each element's sign, and the mean magnitude.

    Its memory multiplies gradients by `lr` and `aggregate` divides by it, so the result is a
    gradient, and the optimizer applies its own rate.
    """

    _codec = ByteCodec("efsignsgd")
    usual_memory = "efsignsgd"

    def __init__(self, lr: float = 0.1) -> None:
        super().__init__()
        self.lr = arguments.positive("lr", lr)

    def fused_codec(self) -> ByteCodec:
        return replace(super().fused_codec(), factor=1 / self.lr)

    @fusable
    def aggregate(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        return super().aggregate(tensors) * (1 / self.lr)
