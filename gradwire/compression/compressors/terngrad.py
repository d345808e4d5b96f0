"""TernGrad (Wen et al. 2017)."""

from gradwire import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec


class TernGradCompressor(CompiledCompressor):
    """Clips to 2.5 standard deviations, and rounds at random to -s, 0 or s, in two bits.

    s is the largest magnitude after clipping. It is unbiased for the clipped tensor. A constant
    tensor, which has no deviation, is not clipped.
    """

    _codec = ByteCodec("terngrad", randomness="own")

    def __init__(self, *, seed: int = 0) -> None:
        super().__init__()
        self.seed = arguments.whole("seed", seed, 0)
