"""One-bit SGD (Seide et al. 2014)."""

from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec


class OneBitCompressor(CompiledCompressor):
    """Replaces a tensor's negative elements by their mean, and the others by theirs."""

    _codec = ByteCodec("onebit")
    usual_memory = "residual"

    def __init__(self) -> None:
        super().__init__()
