"""The compressors that send signs, and the error feedback of EF-signSGD."""

from dataclasses import replace
from typing import Sequence

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.compressor import Compressor
from gradwire.compression.engine.codecs import ByteCodec
from gradwire.compression.engine.plan import fusable
from gradwire.compression.memory import Memory, ResidualMemory
from gradwire.errors import UsageError


class SignSGDCompressor(CompiledCompressor):
    """Sends each element's sign in one bit. The result is the majority's: -1 or +1, or 0 in a tie.

    A zero is sent as positive by even ranks and as negative by odd ones. Were zeros and ties
    always positive, they would push every weight the same way.

    With plain SGD the learning rate is the size of every weight's step, so it must be small. Adam
    does not damp it either, and gets a lower rate from `learning_rate_factor`.
    After Bernstein et al. 2018.
    """

    average = False
    learning_rate_factor = 0.3
    _codec = ByteCodec("signsgd", kind="vote")

    @fusable
    def aggregate(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.sign(super().aggregate(tensors))


class SignumCompressor(SignSGDCompressor):
    """signSGD on each rank's own m = momentum * m + (1 - momentum) * x.

    After Bernstein et al. 2018.
    """

    learning_rate_factor = 0.1
    _codec = ByteCodec("signum", kind="vote")

    def __init__(self, momentum: float = 0.9) -> None:
        super().__init__()
        self.momentum = arguments.decay("momentum", momentum)

    def fused_codec(self) -> ByteCodec:
        return replace(super().fused_codec(), momentum=self.momentum)


class EFSignSGDCompressor(CompiledCompressor):
    """Sends each element's sign, and the mean magnitude.

    Its memory multiplies gradients by `lr` and `aggregate` divides by it, so the result is a
    gradient, and the optimizer applies its own rate.
    After Karimireddy et al. 2019.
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


class EFSignSGDMemory(ResidualMemory):
    """p = e + lr * g is compressed, and then e = p - C(p). Its compressor divides by `lr` again.

    After Karimireddy et al. 2019.
    """

    catalog_name = "efsignsgd"

    def __init__(self, lr: float = 0.1) -> None:
        super().__init__()
        self.lr = lr

    @property
    def lr(self) -> float:
        return self.gamma

    @lr.setter
    def lr(self, lr: float) -> None:
        self.gamma = arguments.positive("lr", lr)

    @classmethod
    def for_compressor(cls, compressor: Compressor) -> Memory:
        return cls(compressor.lr) if isinstance(compressor, EFSignSGDCompressor) else cls()

    def check_compressor(self, compressor: Compressor) -> None:
        if isinstance(compressor, EFSignSGDCompressor) and compressor.lr != self.lr:
            raise UsageError(
                f"EFSignSGDCompressor has lr={compressor.lr} and its memory lr={self.lr}, which "
                f"would scale the gradients. Use EFSignSGDMemory({compressor.lr})."
            )
