"""Top-k sparsification (Aji and Heafield 2017; Stich et al. 2018)."""

from gradwire.compression.compiled import RatioCompressor
from gradwire.compression.engine.codecs import ByteCodec


class TopKCompressor(RatioCompressor):
    """Keeps the k = max(1, floor(compress_ratio * d)) largest magnitudes of a tensor's d elements.

    The selection is exact, and among equal magnitudes the lower index wins. Zeros are not sent.
    Each element costs 32 bits and about 2 + log2(d / k) for its index.
    """

    _codec = ByteCodec("topk")
