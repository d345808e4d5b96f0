"""What every classifier's network is built from, besides its images."""

from typing import NamedTuple, Optional

from gradwire.models.precision import FLOAT32, Precision
from gradwire.models.randomness import RandomKey


class NetworkOptions(NamedTuple):
    num_classes: int

    key: Optional[RandomKey] = None
    """For dropout. A network is built for training if it has a key, and for inference if not."""

    precision: Precision = FLOAT32
    dropout_rate: float = 0.5
    batch_norm_momentum: float = 0.99

    width: float = 1.0
    """Multiplies the number of filters of All-CNN and the MNIST network."""

    @property
    def training(self) -> bool:
        return self.key is not None

    def filters(self, at_full_width: int) -> int:
        return max(1, round(at_full_width * self.width))
