"""The compressors that send some of the elements."""

from typing import Tuple

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compression.compiled import CompiledCompressor, RandomRatioCompressor, RatioCompressor
from gradwire.compression.engine.codecs import ByteCodec


class TopKCompressor(RatioCompressor):
    """Keeps the k = max(1, floor(compress_ratio * d)) largest magnitudes of a tensor's d elements.

    The selection is exact, and among equal magnitudes the lower index wins. Zeros are not sent.
    Each element costs 32 bits and about 2 + log2(d / k) for its index.
    After Aji and Heafield 2017; Stich et al. 2018.
    """

    _codec = ByteCodec("topk")


class RandomKCompressor(RandomRatioCompressor):
    """Keeps k = max(1, floor(compress_ratio * d)) elements, drawn without replacement.

    All ranks draw the same ones, so only values travel, and they can be summed. They are not
    rescaled. The draw follows from `seed`, the tensor's name and a saved count of steps.
    After Stich et al. 2018.
    """

    _codec = ByteCodec("randomk", summable_as=tf.float32, randomness="shared")


class ThresholdCompressor(CompiledCompressor):
    """Sends the elements whose magnitude exceeds `threshold`, exactly. There may be none."""

    _codec = ByteCodec("threshold")
    usual_memory = "residual"

    def __init__(self, threshold: float = 0.01) -> None:
        super().__init__()
        self.threshold = arguments.within("threshold", threshold, 0, 1e38)

    def _params(self) -> Tuple[float, ...]:
        return (self.threshold,)


class AdapSparseCompressor(RandomRatioCompressor):
    """Sends x / q with probability q = min(lambda * |x|, 1), where the q add up to ratio * d.

    It is unbiased, and its variance is usually too large for error feedback. The variance also
    shortens Adam's steps, so `learning_rate_factor` doubles its rate.
    After Wangni et al. 2018.
    """

    learning_rate_factor = 2.0
    _codec = ByteCodec("adapsparse", randomness="own")
    usual_memory = "none"


class AdaqCompressor(RatioCompressor):
    """Replaces the largest share of the positive elements by their mean, and likewise the negative.

    Of a group of m elements it keeps exactly max(1, floor(compress_ratio * m)), or none if m is 0.
    Each costs its index and one bit.
    After Dryden et al. 2016.
    """

    _codec = ByteCodec("adaq")
