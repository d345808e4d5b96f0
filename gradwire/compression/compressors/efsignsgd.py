"""signSGD with error feedback (Karimireddy et al. 2019)."""

from typing import Sequence

import tensorflow.compat.v1 as tf

from gradwire.compression import arguments
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.memories.efsignsgd import EFSignSGDMemory


class EFSignSGDCompressor(CompiledCompressor):
    """Sends each element's sign, and the mean magnitude.

    Its memory multiplies gradients by `lr` and `aggregate` divides by it, so the result is a
    gradient, and the optimizer applies its own rate.
    """

    _codec = "efsignsgd"
    usual_memory = "efsignsgd"

    def __init__(self, lr: float = 0.1) -> None:
        super().__init__()
        self.lr = arguments.positive("lr", lr)

    def aggregate(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        return super().aggregate(tensors) * self._result_factor()

    def _result_factor(self) -> float:
        return 1 / self.lr

    def _own_memory(self) -> EFSignSGDMemory:
        return EFSignSGDMemory(self.lr)
