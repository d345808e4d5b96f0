"""No compression."""

import tensorflow.compat.v1 as tf

from gradwire.compression.compressor import Codec, CompiledCompressor


class NoneCompressor(CompiledCompressor):
    """Sends every tensor exactly, in its own type, with the same guard against overflow."""

    def __init__(self) -> None:
        super().__init__()

    def _codec(self) -> Codec:
        return Codec("none", summable_as=tf.float32)

    def _takes(self, dtype: tf.DType) -> bool:
        return bool(dtype.base_dtype == tf.float32)
