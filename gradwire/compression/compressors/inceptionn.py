"""INCEPTIONN (Li et al. 2018)."""

from typing import Tuple

from gradwire import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec

# GRACE's default, which it reads as the paper's 2^-10. Taken literally, it would compress nothing.
_GRACE_DEFAULT = 2e-10


class INCEPTIONNCompressor(CompiledCompressor):
    """Sends each element in 0, 8, 16 or 32 bits and a 2-bit tag, with an error below `error_bound`.

    The default, 2e-10, means 2^-10, as it does in GRACE. Any other bound is taken as it is.
    """

    _codec = ByteCodec("inceptionn")
    usual_memory = "residual"

    def __init__(self, error_bound: float = _GRACE_DEFAULT) -> None:
        super().__init__()
        self.error_bound = arguments.within("error_bound", error_bound, 1e-30, 1e30)

    def _params(self) -> Tuple[float, ...]:
        return (2.0**-10 if self.error_bound == _GRACE_DEFAULT else self.error_bound,)
