"""Deep Gradient Compression (Lin et al. 2018)."""

from gradwire.compression.compiled import RatioCompressor
from gradwire.compression.engine.codecs import ByteCodec


class DgcCompressor(RatioCompressor):
    """Top-k of `DgcMemory`'s accumulated momentum. `ratio_warmup_steps` gives the paper's warm-up.

    The paper estimates the cut-off from a sample. Here the sample only speeds up an exact choice.
    """

    _codec = ByteCodec("topk")
    usual_memory = "dgc"
