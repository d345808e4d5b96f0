"""The 8-bit dynamic format (Dettmers 2016)."""

from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec


class U8bitCompressor(CompiledCompressor):
    """Sends a sign, and the nearest of 128 shares of the tensor's largest magnitude.

    The shares span six decades, with twice as many in each as in the one below.
    """

    _codec = ByteCodec("u8bit")
    usual_memory = "residual"

    def __init__(self) -> None:
        super().__init__()
