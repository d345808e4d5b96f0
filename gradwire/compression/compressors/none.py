"""No compression."""

import tensorflow.compat.v1 as tf

from gradwire.compression.compiled import CompiledCompressor


class NoneCompressor(CompiledCompressor):
    """Sends every tensor exactly, in its own type, with the same guard against overflow."""

    _codec = "none"
    _summable_as = tf.float32

    def __init__(self) -> None:
        super().__init__()

    def _takes(self, dtype: tf.DType) -> bool:
        return bool(dtype.base_dtype == tf.float32)
