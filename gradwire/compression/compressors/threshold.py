"""Sparsification by a fixed threshold."""

from typing import Tuple

from gradwire import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec


class ThresholdCompressor(CompiledCompressor):
    """Sends the elements whose magnitude exceeds `threshold`, exactly. There may be none."""

    _codec = ByteCodec("threshold")
    usual_memory = "residual"

    def __init__(self, threshold: float = 0.01) -> None:
        super().__init__()
        self.threshold = arguments.within("threshold", threshold, 0, 1e38)

    def _params(self) -> Tuple[float, ...]:
        return (self.threshold,)
