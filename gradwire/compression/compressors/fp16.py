"""Half precision."""

import tensorflow.compat.v1 as tf

from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec


class FP16Compressor(CompiledCompressor):
    """Rounds each element to float16: 16 bits, with a relative error of at most 2^-11.

    A value beyond 65,504 counts as an overflow. `Allgather` adds in float32. `Allreduce` adds in
    float16, and repeats a sum that overflows with the payloads scaled down.
    """

    _codec = ByteCodec("fp16", summable_as=tf.float16)

    def __init__(self) -> None:
        super().__init__()
