"""Unbiased sparsification (Wangni et al. 2018)."""

from gradwire.compression.compiled import RandomRatioCompressor
from gradwire.compression.engine.codecs import ByteCodec


class AdapSparseCompressor(RandomRatioCompressor):
    """Sends x / q with probability q = min(lambda * |x|, 1), where the q add up to ratio * d.

    It is unbiased, and its variance is usually too large for error feedback. The variance also
    shortens Adam's steps, so `learning_rate_factor` doubles its rate.
    """

    learning_rate_factor = 2.0
    _codec = ByteCodec("adapsparse", randomness="own")
    usual_memory = "none"
