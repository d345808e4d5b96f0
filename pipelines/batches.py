"""The order of training examples: one seeded permutation per epoch, dealt out to the ranks."""

import abc
from typing import Any, Dict, Iterator, NamedTuple, Tuple

import numpy as np

from gradwire.errors import UsageError

Signature = Dict[str, Tuple[np.dtype, Tuple[int, ...]]]

_ORDER_STREAM, _EXAMPLE_STREAM = 0, 1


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

    def finish(self, batch: Dict[str, Any]) -> Dict[str, Any]:
        """The steps, in TensorFlow ops, that are left until a batch has reached its compute rank.

        Turning uint8 pixels into floats belongs here, so that a quarter of the bytes travel.
        """
        return batch


class Batch(NamedTuple):
    """One rank's part of a global batch."""

    arrays: Dict[str, np.ndarray]

    next_position: int
    """Where the stream resumes after this batch: epoch * len(source) + offset, on every rank."""

    dropped: int
    """How many examples this step passed over, in the whole job, at the end of an epoch."""


def epoch_order(length: int, seed: int, epoch: int) -> np.ndarray:
    """The indices of one epoch, in the order in which they are used."""
    return np.random.RandomState(_derive_seed(seed, _ORDER_STREAM, epoch, 0)).permutation(length)


def example_seed(seed: int, epoch: int, index: int) -> int:
    """The seed with which an example is augmented in one epoch."""
    return _derive_seed(seed, _EXAMPLE_STREAM, epoch, index)


def steps_per_epoch(source: ExampleSource, batch_size: int, size: int) -> int:
    """The number of whole global batches in an epoch. Refuses a source that fills none."""
    if batch_size < 1 or size < 1:
        raise UsageError(
            f"The batch size and the rank count must be at least 1, got {batch_size} and {size}."
        )
    length = len(source)
    if length == 0:
        raise UsageError("The data has no training examples.")
    if length < batch_size * size:
        ranks = min(size, length)
        remedy = f"--batch-size {length // ranks}" + (f" --np {ranks}" if ranks < size else "")
        raise UsageError(
            f"One step takes {batch_size * size} examples ({batch_size} on each of {size} "
            f"rank(s)), but an epoch has only {length}. Use {remedy}, or more data."
        )
    return length // (batch_size * size)


def training_batches(
    source: ExampleSource, *, seed: int, batch_size: int, rank: int, size: int, position: int
) -> Iterator[Batch]:
    """The endless stream of one rank's batches, from `position` on.

    A global batch is the next `batch_size * size` examples of the epoch, and each rank takes its
    slice. The order does not depend on `size`, so a position saved under one rank count resumes
    under another. What is left of an epoch after its last whole global batch is dropped.
    """
    steps_per_epoch(source, batch_size, size)
    if not 0 <= rank < size:
        raise UsageError(f"rank must be from 0 to {size - 1}, got {rank}.")
    if position < 0:
        raise UsageError(f"position must be at least 0, got {position}.")
    return _stream(source, seed, batch_size, rank, size, position)


def _stream(
    source: ExampleSource, seed: int, batch_size: int, rank: int, size: int, position: int
) -> Iterator[Batch]:
    length, stride = len(source), batch_size * size
    epoch, offset = divmod(position, length)
    dropped = 0
    if length - offset < stride:  # Only when resuming with a larger global batch.
        epoch, offset, dropped = epoch + 1, 0, length - offset
    while True:
        order = epoch_order(length, seed, epoch)
        for start in range(offset, length - stride + 1, stride):
            first = start + rank * batch_size
            examples = [
                source.load(index, example_seed(seed, epoch, index))
                for index in order[first : first + batch_size].tolist()
            ]
            arrays = {name: np.stack([one[name] for one in examples]) for name in source.signature}
            end = start + stride
            if length - end < stride:
                end, dropped = length, dropped + length - end
            yield Batch(arrays, epoch * length + end, dropped)
            dropped = 0
        epoch, offset = epoch + 1, 0


def _derive_seed(seed: int, *key: int) -> int:
    return int(np.random.SeedSequence(seed % 2**64, spawn_key=key).generate_state(1)[0])
