"""Random-k sparsification (Stich et al. 2018)."""

import tensorflow.compat.v1 as tf

from gradwire.compression.compiled import RandomRatioCompressor
from gradwire.compression.engine.codecs import ByteCodec


class RandomKCompressor(RandomRatioCompressor):
    """Keeps k = max(1, floor(compress_ratio * d)) elements, drawn without replacement.

    All ranks draw the same ones, so only values travel, and they can be summed. They are not
    rescaled. The draw follows from `seed`, the tensor's name and a saved count of steps.
    """

    _codec = ByteCodec("randomk", summable_as=tf.float32, randomness="shared")
