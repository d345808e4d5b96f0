"""The error feedback of EF-signSGD (Karimireddy et al. 2019)."""

from typing import Any

from gradwire.compression import arguments
from gradwire.compression.memory import ResidualMemory
from gradwire.errors import UsageError


class EFSignSGDMemory(ResidualMemory):
    """p = e + lr * g is compressed, and then e = p - C(p). Its compressor divides by `lr` again."""

    _key = "efsignsgd"

    def __init__(self, lr: float = 0.1) -> None:
        self.lr = arguments.positive("lr", lr)
        super().__init__(gamma=self.lr)

    def _check_partner(self, compressor: Any) -> None:
        if compressor.lr != self.lr:
            raise UsageError(
                f"EFSignSGDCompressor has lr={compressor.lr} and its memory lr={self.lr}, which "
                f"would scale the gradients. Use EFSignSGDMemory({compressor.lr})."
            )
