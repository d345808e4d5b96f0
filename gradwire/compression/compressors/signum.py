"""Signum (Bernstein et al. 2018)."""

from typing import Any, Sequence

from gradwire.compression import arguments
from gradwire.compression.compressors.signsgd import SignSGDCompressor
from gradwire.compression.engine.transaction import Transaction


class SignumCompressor(SignSGDCompressor):
    """signSGD on each rank's own m = momentum * m + (1 - momentum) * x."""

    learning_rate_factor = 0.1
    _codec = "signum"

    def __init__(self, momentum: float = 0.9) -> None:
        super().__init__()
        self.momentum = arguments.number(
            "momentum", momentum, "at least 0 and below 1", lambda x: 0 <= x < 1
        )

    def _own_state(self, keys: Sequence[str], transaction: Transaction) -> Any:
        slots = transaction.staged_slots(self, keys, "momentum")
        return {"momenta": slots, "momentum": self.momentum}
