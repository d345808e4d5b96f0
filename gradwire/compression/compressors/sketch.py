"""The bucketing of SketchML (Jiang et al. 2018)."""

from typing import Tuple

from gradwire import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec


class SketchCompressor(CompiledCompressor):
    """Sorts the elements into `quantiles` buckets of about equal size, and sends each one's mean.

    The edges are exact quantiles for up to 64 elements a bucket, and those of a sample beyond.
    """

    _codec = ByteCodec("sketch")
    usual_memory = "residual"

    def __init__(self, quantiles: int = 64) -> None:
        super().__init__()
        self.quantiles = arguments.whole("quantiles", quantiles, 2, 4096)

    def _params(self) -> Tuple[float, ...]:
        return (self.quantiles,)
