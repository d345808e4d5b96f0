"""The order of examples: one seeded permutation per epoch, dealt out to the compute ranks.

A step takes the next `batch_size * shards` examples of the epoch, and each shard a slice of them.
The permutation does not depend on `shards`, so a position saved under one rank count resumes under
another. A position is epoch * length + offset.
"""

import functools
from typing import NamedTuple, Optional

import numpy as np

from gradwire import arguments
from gradwire.errors import UsageError

_ORDER_STREAM, _EXAMPLE_STREAM, _BULK_STREAM = 0, 1, 2
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


class Order(NamedTuple):
    """All that decides which examples a shard gets, beside the data and the number of shards."""

    seed: int
    batch_size: int

    epochs: Optional[int] = None
    """None never ends."""

    keep_remainder: bool = False
    """Whether an epoch's last, incomplete step is delivered. If not, it is dropped and counted."""

    shuffle: bool = True


class BatchSpan(NamedTuple):
    position: int
    next_position: int
    dropped: int
    """How many examples it passes over, in the whole job, at the end of an epoch."""


class Places(NamedTuple):
    """What to load into some rows of a batch."""

    positions: np.ndarray
    examples: np.ndarray


class Schedule:
    def __init__(self, length: int, order: Order, shards: int, position: int = 0) -> None:
        self.order, self.shards = order, shards
        self._length, self._stride = length, order.batch_size * shards
        if not (order.keep_remainder and length and order.batch_size > 0):
            steps_per_epoch(length, order.batch_size, shards)
        self._first_epoch, self._offset = divmod(position, length)
        self._first_steps = self._steps_in(length - self._offset)
        self._later_steps = self._steps_in(length)
        self._permutation = functools.lru_cache(2)(self._permute)
        self._bulk_start = functools.lru_cache(2)(self._derive_bulk_start)
        self.steps: Optional[int] = None
        if order.epochs is not None:
            later = order.epochs - self._first_epoch - 1
            self.steps = 0 if later < 0 else self._first_steps + later * self._later_steps

    def step(self, number: int) -> BatchSpan:
        if number < self._first_steps:
            epoch, start = self._first_epoch, self._offset + number * self._stride
        else:
            epochs, within = divmod(number - self._first_steps, self._later_steps)
            epoch, start = self._first_epoch + 1 + epochs, within * self._stride
        end = min(start + self._stride, self._length)
        dropped = 0 if self._steps_in(self._length - end) else self._length - end
        end += dropped
        if number == 0 and not self._first_steps:  # Resumed with a larger step than is left.
            dropped += self._length - self._offset
        return BatchSpan(epoch * self._length + start, epoch * self._length + end, dropped)

    def places(self, number: int, shard: int, rows: np.ndarray) -> Places:
        """In a shard's batch of that step. Rows past the end of the epoch are left out."""
        epoch, start = divmod(self.step(number).position, self._length)
        offsets = start + shard * self.order.batch_size + rows
        offsets = offsets[offsets < self._length]
        examples = self._permutation(epoch)[offsets] if self.order.shuffle else offsets
        return Places(epoch * self._length + offsets, examples.astype(np.int64))

    def seed(self, position: int, example: int) -> int:
        """The 32-bit seed with which an example is augmented in the position's epoch."""
        return _derive_seed(self.order.seed, _EXAMPLE_STREAM, position // self._length, example)

    def bulk_seeds(self, places: Places) -> np.ndarray:
        """As `seed`, for one batch: 64 well-mixed bits each, by SplitMix64 from the epoch's."""
        start = self._bulk_start(int(places.positions[0]) // self._length)
        bits = start + places.examples.astype(np.uint64) * _GOLDEN
        for shift, factor in _MIXING:
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return bits

    def _derive_bulk_start(self, epoch: int) -> np.uint64:
        return np.uint64(_derive_seed(self.order.seed, _BULK_STREAM, epoch) << 32)

    def _steps_in(self, examples: int) -> int:
        steps, left = divmod(examples, self._stride)
        return steps + bool(left and self.order.keep_remainder)

    def _permute(self, epoch: int) -> np.ndarray:
        seed = _derive_seed(self.order.seed, _ORDER_STREAM, epoch, 0)
        order = np.arange(self._length, dtype=np.min_scalar_type(self._length))
        np.random.RandomState(seed).shuffle(order)
        return order


def steps_per_epoch(length: int, batch_size: int, shards: int) -> int:
    """The number of whole steps in an epoch. Refuses data that fills none."""
    arguments.count("The batch size", batch_size)
    arguments.count("The rank count", shards)
    if length == 0:
        raise UsageError("The data has no training examples.")
    if length < batch_size * shards:
        ranks = min(shards, length)
        remedy = f"--batch-size {length // ranks}" + (f" --np {ranks}" if ranks < shards else "")
        raise UsageError(
            f"One step takes {batch_size * shards} examples ({batch_size} on each of {shards} "
            f"rank(s)), but an epoch has only {length}. Use {remedy}, or more data."
        )
    return length // (batch_size * shards)


def _derive_seed(seed: int, *key: int) -> int:
    return int(np.random.SeedSequence(seed % 2**64, spawn_key=key).generate_state(1)[0])
