"""The error feedback of EF-signSGD (Karimireddy et al. 2019)."""

from gradwire import arguments
from gradwire.compression.compressor import Compressor
from gradwire.compression.compressors.efsignsgd import EFSignSGDCompressor
from gradwire.compression.memory import Memory, ResidualMemory
from gradwire.errors import UsageError


class EFSignSGDMemory(ResidualMemory):
    """p = e + lr * g is compressed, and then e = p - C(p). Its compressor divides by `lr` again."""

    catalog_name = "efsignsgd"

    def __init__(self, lr: float = 0.1) -> None:
        super().__init__()
        self.lr = lr

    @property
    def lr(self) -> float:
        return self.gamma

    @lr.setter
    def lr(self, lr: float) -> None:
        self.gamma = arguments.positive("lr", lr)

    @classmethod
    def for_compressor(cls, compressor: Compressor) -> Memory:
        return cls(compressor.lr) if isinstance(compressor, EFSignSGDCompressor) else cls()

    def check_compressor(self, compressor: Compressor) -> None:
        if isinstance(compressor, EFSignSGDCompressor) and compressor.lr != self.lr:
            raise UsageError(
                f"EFSignSGDCompressor has lr={compressor.lr} and its memory lr={self.lr}, which "
                f"would scale the gradients. Use EFSignSGDMemory({compressor.lr})."
            )
