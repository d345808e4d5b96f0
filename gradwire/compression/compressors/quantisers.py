"""The compressors that send every element in fewer bits."""

from typing import Tuple

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec


class FP16Compressor(CompiledCompressor):
    """Rounds each element to float16: 16 bits, with a relative error of at most 2^-11.

    A value beyond 65,504 counts as an overflow. `Allgather` adds in float32. `Allreduce` adds in
    float16, and repeats a sum that overflows with the payloads scaled down.
    """

    _codec = ByteCodec("fp16", summable_as=tf.float16)


class U8bitCompressor(CompiledCompressor):
    """Sends a sign, and the nearest of 128 shares of the tensor's largest magnitude.

    The shares span six decades, with twice as many in each as in the one below.
    After Dettmers 2016.
    """

    _codec = ByteCodec("u8bit")
    usual_memory = "residual"


class NaturalCompressor(CompiledCompressor):
    """Rounds each magnitude at random to a power of two, and sends its sign and exponent: 9 bits.

    It is unbiased, with a variance of at most an eighth of the squared norm.
    After Horvath et al. 2019.
    """

    _codec = ByteCodec("natural", randomness="own")

    def __init__(self, *, seed: int = 0) -> None:
        super().__init__()
        self.seed = arguments.whole("seed", seed, 0)


class QSGDCompressor(CompiledCompressor):
    """Rounds each element at random to a multiple of the tensor's norm over s = `quantum_num`.

    It is unbiased, with a variance of at most min(d / s^2, sqrt(d) / s) times the squared norm,
    and takes ceil(log2(2s + 1)) bits an element.
    After Alistarh et al. 2017.
    """

    _codec = ByteCodec("qsgd", randomness="own")

    def __init__(self, quantum_num: int = 127, *, seed: int = 0) -> None:
        super().__init__()
        self.quantum_num = arguments.whole("quantum_num", quantum_num, 1, 32767)
        self.seed = arguments.whole("seed", seed, 0)

    def _params(self) -> Tuple[float, ...]:
        return (self.quantum_num,)


class TernGradCompressor(CompiledCompressor):
    """Clips to 2.5 standard deviations, and rounds at random to -s, 0 or s, in two bits.

    s is the largest magnitude after clipping. It is unbiased for the clipped tensor. A constant
    tensor, which has no deviation, is not clipped.
    After Wen et al. 2017.
    """

    _codec = ByteCodec("terngrad", randomness="own")

    def __init__(self, *, seed: int = 0) -> None:
        super().__init__()
        self.seed = arguments.whole("seed", seed, 0)


class OneBitCompressor(CompiledCompressor):
    """Replaces a tensor's negative elements by their mean, and the others by theirs.

    After Seide et al. 2014.
    """

    _codec = ByteCodec("onebit")
    usual_memory = "residual"


class SketchCompressor(CompiledCompressor):
    """Sorts the elements into `quantiles` buckets of about equal size, and sends each one's mean.

    The edges are exact quantiles for up to 64 elements a bucket, and those of a sample beyond.
    After Jiang et al. 2018.
    """

    _codec = ByteCodec("sketch")
    usual_memory = "residual"

    def __init__(self, quantiles: int = 64) -> None:
        super().__init__()
        self.quantiles = arguments.whole("quantiles", quantiles, 2, 4096)

    def _params(self) -> Tuple[float, ...]:
        return (self.quantiles,)


# GRACE's default, which it reads as the paper's 2^-10. Taken literally, it would compress nothing.
_GRACE_DEFAULT = 2e-10


class INCEPTIONNCompressor(CompiledCompressor):
    """Sends each element in 0, 8, 16 or 32 bits and a 2-bit tag, with an error below `error_bound`.

    The default, 2e-10, means 2^-10, as it does in GRACE. Any other bound is taken as it is.
    After Li et al. 2018.
    """

    _codec = ByteCodec("inceptionn")
    usual_memory = "residual"

    def __init__(self, error_bound: float = _GRACE_DEFAULT) -> None:
        super().__init__()
        self.error_bound = arguments.within("error_bound", error_bound, 1e-30, 1e30)

    def _params(self) -> Tuple[float, ...]:
        return (2.0**-10 if self.error_bound == _GRACE_DEFAULT else self.error_bound,)
