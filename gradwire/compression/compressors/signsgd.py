"""signSGD with majority vote (Bernstein et al. 2018)."""

from typing import Sequence

import tensorflow.compat.v1 as tf

from gradwire.compression.compiled import CompiledCompressor


class SignSGDCompressor(CompiledCompressor):
    """Sends each element's sign in one bit. The result is the majority's: -1 or +1, at any scale.

    Zero counts as positive, and so does a tied vote. With plain SGD the learning rate is the size
    of every weight's step, so it must be small. Adam does not damp it either, and gets a tenth of
    its usual rate from `learning_rate_factor`.
    """

    learning_rate_factor = 0.1
    _codec = "signsgd"

    def __init__(self) -> None:
        super().__init__(average=False)

    def aggregate(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        votes = super().aggregate(tensors)
        return tf.sign(votes + 0.5)
