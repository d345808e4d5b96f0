"""No compression."""

from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import EXACT


class NoneCompressor(CompiledCompressor):
    """Sends every tensor exactly, in its own type, with the same guard against overflow."""

    _codec = EXACT

    def __init__(self) -> None:
        super().__init__()
