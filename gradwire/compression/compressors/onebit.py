"""One-bit SGD (Seide et al. 2014)."""

from gradwire.compression.compiled import CompiledCompressor


class OneBitCompressor(CompiledCompressor):
    """Replaces a tensor's negative elements by their mean, and the others by theirs."""

    _codec = "onebit"
    usual_memory = "residual"

    def __init__(self) -> None:
        super().__init__()
