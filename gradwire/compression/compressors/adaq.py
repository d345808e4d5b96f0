"""Adaptive quantisation (Dryden et al. 2016)."""

from gradwire.compression.compiled import RatioCompressor
from gradwire.compression.engine.codecs import ByteCodec


class AdaqCompressor(RatioCompressor):
    """Replaces the largest share of the positive elements by their mean, and likewise the negative.

    Of a group of m elements it keeps exactly max(1, floor(compress_ratio * m)), or none if m is 0.
    Each costs its index and one bit.
    """

    _codec = ByteCodec("adaq")
