"""Top-k sparsification (Aji and Heafield 2017; Stich et al. 2018)."""

from gradwire.compression import arguments
from gradwire.compression.compressor import Codec, CompiledCompressor


class TopKCompressor(CompiledCompressor):
    """Keeps the k = max(1, floor(compress_ratio * d)) largest magnitudes of a tensor's d elements.

    The selection is exact, and among equal magnitudes the lower index wins. Zeros are not sent.
    Each element costs 32 bits and about 2 + log2(d / k) for its index.
    """

    _usual_memory = "residual"

    def __init__(self, compress_ratio: float = 0.01) -> None:
        super().__init__(tensors_size_are_same=False)
        self.compress_ratio = arguments.ratio("compress_ratio", compress_ratio)

    def _codec(self) -> Codec:
        return Codec("topk", (arguments.ratio("compress_ratio", self.compress_ratio),))
