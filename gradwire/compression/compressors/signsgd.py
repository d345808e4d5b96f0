"""signSGD with majority vote (Bernstein et al. 2018)."""

from typing import Sequence

import tensorflow.compat.v1 as tf

from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec
from gradwire.compression.engine.plan import fusable


class SignSGDCompressor(CompiledCompressor):
    """Sends each element's sign in one bit. The result is the majority's: -1 or +1, or 0 in a tie.

    A zero is sent as positive by even ranks and as negative by odd ones. Were zeros and ties
    always positive, they would push every weight the same way.

    With plain SGD the learning rate is the size of every weight's step, so it must be small. Adam
    does not damp it either, and gets a lower rate from `learning_rate_factor`.
    """

    learning_rate_factor = 0.3
    _codec = ByteCodec("signsgd", kind="vote")

    def __init__(self) -> None:
        super().__init__(average=False)

    @fusable
    def aggregate(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.sign(super().aggregate(tensors))
