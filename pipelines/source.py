"""What a pipeline makes its batches from."""

import abc
from typing import TYPE_CHECKING, Dict, Tuple

import numpy as np

if TYPE_CHECKING:
    import tensorflow.compat.v1 as tf

Signature = Dict[str, Tuple[np.dtype, Tuple[int, ...]]]


class ExampleSource(abc.ABC):
    """Training examples that can be loaded in any order, by any process."""

    signature: Signature
    """The type and shape of each array of one example."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of examples in an epoch."""

    @abc.abstractmethod
    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        """One preprocessed example: a pure function of `index` and the 32-bit `seed`.

        Several threads call it at once. It raises `DataError` for a record that cannot be read.
        """

    def finish(self, batch: Dict[str, "tf.Tensor"]) -> Dict[str, "tf.Tensor"]:
        """The steps, in TensorFlow ops, that are left until a batch has reached its compute rank.

        Turning uint8 pixels into floats belongs here, so that a quarter of the bytes travel.
        """
        return batch


class BulkSource(ExampleSource):
    """For examples so small that a Python call for each would cost more than training on it."""

    @abc.abstractmethod
    def load_many(self, indices: np.ndarray, seeds: np.ndarray) -> Dict[str, np.ndarray]:
        """Arrays with one row for each index, which depends on that index and its seed alone.

        The seeds are uint64, all of whose bits are well mixed, and are new in each epoch.
        """

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        arrays = self.load_many(np.array([index]), np.array([seed], np.uint64))
        return {name: values[0] for name, values in arrays.items()}
