"""Random-k sparsification (Stich et al. 2018)."""

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compression.compiled import Ratio, RatioByName, RatioCompressor
from gradwire.compression.engine.codecs import ByteCodec


class RandomKCompressor(RatioCompressor):
    """Keeps k = max(1, floor(compress_ratio * d)) elements, drawn without replacement.

    All ranks draw the same ones, so only values travel, and they can be summed. They are not
    rescaled. The draw follows from `seed`, the tensor's name and a saved count of steps.
    """

    _codec = ByteCodec("randomk", summable_as=tf.float32, randomness="shared")

    def __init__(
        self,
        compress_ratio: Ratio = 0.01,
        *,
        ratio_warmup_steps: int = 0,
        seed: int = 0,
        ratio_by_name: RatioByName = "",
    ) -> None:
        super().__init__(
            compress_ratio, ratio_warmup_steps=ratio_warmup_steps, ratio_by_name=ratio_by_name
        )
        self.seed = arguments.whole("seed", seed, 0)
