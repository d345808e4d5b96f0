"""QSGD (Alistarh et al. 2017)."""

from typing import Tuple

from gradwire import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec


class QSGDCompressor(CompiledCompressor):
    """Rounds each element at random to a multiple of the tensor's norm over s = `quantum_num`.

    It is unbiased, with a variance of at most min(d / s^2, sqrt(d) / s) times the squared norm,
    and takes ceil(log2(2s + 1)) bits an element.
    """

    _codec = ByteCodec("qsgd", randomness="own")

    def __init__(self, quantum_num: int = 127, *, seed: int = 0) -> None:
        super().__init__()
        self.quantum_num = arguments.whole("quantum_num", quantum_num, 1, 32767)
        self.seed = arguments.whole("seed", seed, 0)

    def _params(self) -> Tuple[float, ...]:
        return (self.quantum_num,)
