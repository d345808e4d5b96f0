"""Signum (Bernstein et al. 2018)."""

from dataclasses import replace

from gradwire import arguments
from gradwire.compression.compressors.signsgd import SignSGDCompressor
from gradwire.compression.engine.codecs import ByteCodec


class SignumCompressor(SignSGDCompressor):
    """signSGD on each rank's own m = momentum * m + (1 - momentum) * x."""

    learning_rate_factor = 0.1
    _codec = ByteCodec("signum", kind="vote")

    def __init__(self, momentum: float = 0.9) -> None:
        super().__init__()
        self.momentum = arguments.decay("momentum", momentum)

    def fused_codec(self) -> ByteCodec:
        return replace(super().fused_codec(), momentum=self.momentum)
