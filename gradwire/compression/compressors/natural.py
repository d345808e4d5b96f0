"""Natural compression (Horvath et al. 2019)."""

from gradwire import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec


class NaturalCompressor(CompiledCompressor):
    """Rounds each magnitude at random to a power of two, and sends its sign and exponent: 9 bits.

    It is unbiased, with a variance of at most an eighth of the squared norm.
    """

    _codec = ByteCodec("natural", randomness="own")

    def __init__(self, *, seed: int = 0) -> None:
        super().__init__()
        self.seed = arguments.whole("seed", seed, 0)
