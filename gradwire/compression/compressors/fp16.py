"""Half precision."""

import tensorflow.compat.v1 as tf

from gradwire.compression.compiled import CompiledCompressor


class FP16Compressor(CompiledCompressor):
    """Rounds each element to float16: 16 bits, with a relative error of at most 2^-11.

    A value beyond 65,504 counts as an overflow. So does such a sum under `Allreduce`, which adds
    in float16; `Allgather` adds in float32.
    """

    _codec = "fp16"
    _summable_as = tf.float16

    def __init__(self) -> None:
        super().__init__()
