"""Unbiased sparsification (Wangni et al. 2018)."""

from gradwire import arguments
from gradwire.compression.compiled import Ratio, RatioByName, RatioCompressor
from gradwire.compression.engine.codecs import ByteCodec


class AdapSparseCompressor(RatioCompressor):
    """Sends x / q with probability q = min(lambda * |x|, 1), where the q add up to ratio * d.

    It is unbiased, and its variance is usually too large for error feedback. The variance also
    shortens Adam's steps, so `learning_rate_factor` doubles its rate.
    """

    learning_rate_factor = 2.0
    _codec = ByteCodec("adapsparse", randomness="own")
    usual_memory = "none"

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
