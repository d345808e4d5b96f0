"""What the transport moves: an input's work, cut into numbered blocks that any rank can make.

A block is first *read*, which is cheap and goes in order, and then *made*, which is the costly part
and depends on nothing but what was read. So who makes a block never changes it.
"""

import abc
import collections
import ctypes
import functools
import itertools
import operator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import (
    Any,
    Callable,
    Deque,
    Dict,
    Generator,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
)

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.graphs import DTypeLike
from gradwire.pipelines.layout import Split

Stopped = Callable[[], bool]

ALIGNMENT = 64
_NO_NUMBERS = np.zeros(0, np.int64)


class Block(NamedTuple):
    arrays: Sequence[np.ndarray]
    note: Any = None
    """Small, and picklable."""


class Batch(NamedTuple):
    """One rank's part of a step. The last three are those of an `ExampleSource`."""

    arrays: Sequence[np.ndarray]
    next_position: int
    positions: np.ndarray = _NO_NUMBERS
    holes: np.ndarray = _NO_NUMBERS
    """A number for each skipped example, which is the same for those of one bad record."""
    dropped: int = 0


class Route(NamedTuple):
    """Which ranks read, make and receive the blocks. By default they go to the shards in turn."""

    split: Split

    reader: Optional[int] = None
    """The one rank that may read. With None, each rank reads what it makes."""

    is_sharded: bool = False
    """Each compute rank reads a lane of blocks of its own, and receives them."""

    is_pinned: bool = False
    """Only a block's reader can make it."""

    is_for_all: bool = False
    """Every compute rank needs every block, to make its batches of them."""

    is_apart: bool = False
    """Without preprocessors, the ranks send each other nothing, whatever work that repeats."""

    cycle: Optional[int] = None
    """The turns of the shards start again after so many blocks."""

    @property
    def lanes(self) -> int:
        return self.split.shards if self.is_sharded else 1

    @property
    def is_replicated(self) -> bool:
        return self.split.is_ensemble or (self.is_for_all and not self.is_sharded)

    @property
    def needs_exchange(self) -> bool:
        is_shared = (self.is_for_all or self.reader is not None) and not self.is_apart
        return bool(self.split.preprocessors or (is_shared and self.lanes < self.split.shards))

    def receivers(self, number: int) -> Tuple[int, ...]:
        if self.is_replicated:
            return tuple(range(self.split.compute_ranks))
        turn = number % self.cycle if self.cycle and not self.is_sharded else number
        return (turn % self.split.shards,)

    def reader_of(self, number: int) -> Optional[int]:
        return number % self.lanes if self.is_sharded else self.reader

    def numbers_for(self, rank: int) -> Iterator[int]:
        return (number for number in itertools.count() if rank in self.receivers(number))


class Work(abc.ABC):
    """Blocks, numbered from 0."""

    is_made_by_reading = False

    @abc.abstractmethod
    def read(self, number: int) -> Optional[Block]:
        """None past the end. One thread calls it, with rising numbers."""

    @abc.abstractmethod
    def make(self, number: int, raw: Block) -> Block:
        """Several threads call it at once."""


class Stream(Work):
    """One session's reading of an input."""

    @abc.abstractmethod
    def batches(self, blocks: Iterator[Block]) -> Iterator[Batch]:
        """Takes the blocks that this rank receives, in order."""


class Input:
    """Every rank makes one alike, and a `Feed` brings its batches into a graph."""

    dtypes: Sequence[DTypeLike]
    """Of a batch's arrays."""

    threads: int
    """That make blocks, on each rank."""

    terms: Dict[str, object]
    """What all ranks must agree on."""

    trains = True

    def route(self, split: Split) -> Route:
        """Refuses a split that cannot work."""
        return Route(split)

    def stream(self, position: int, route: Route, rank: int, stopped: Stopped) -> Stream:
        """Its block 0 starts at `position`."""
        raise NotImplementedError

    def batches(self, position: int, route: Route, rank: int, stopped: Stopped) -> Iterator[Batch]:
        """A rank's batches, made by itself."""
        stream = self.stream(position, route, rank, stopped)
        return stream.batches(made_here(stream, route.numbers_for(rank), self.threads))

    def all_batches(self) -> Iterator[Batch]:
        """Those of a lone rank."""
        return self.batches(0, Route(Split(1)), 0, lambda: False)

    def follow(self, session: tf.Session) -> None:
        """Names the session that is about to take batches."""

    def position_after(self, steps: int, shards: int) -> int:
        """From the start of the data."""
        return steps * shards

    def shaped(self, arrays: List[tf.Tensor]) -> Any:
        """A batch's arrays, in the structure that its user expects."""
        raise NotImplementedError

    def finish(self, batch: Any) -> Any:
        """The steps that are left until a `shaped` batch has reached its rank."""
        return batch


def made_here(work: Work, numbers: Iterator[int], threads: int) -> Generator[Block, None, None]:
    """The blocks in order. An error takes the place of its block."""
    if work.is_made_by_reading or threads == 1:
        for number in numbers:
            raw = work.read(number)
            if raw is None:
                return
            yield raw if work.is_made_by_reading else work.make(number, raw)
        return
    pending: Deque["Future[Block]"] = collections.deque()
    with ThreadPoolExecutor(threads, "gradwire_load") as pool:
        try:
            for number in numbers:
                try:
                    raw = work.read(number)
                except Exception as error:
                    pending.append(Future())
                    pending[-1].set_exception(error)
                    break
                if raw is None:
                    break
                pending.append(pool.submit(work.make, number, raw))
                # One more than the threads, so that none waits while a block is handed on.
                if len(pending) > threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An array that TensorFlow takes as a feed without copying it."""
    length = functools.reduce(operator.mul, shape, np.dtype(dtype).itemsize)
    memory = np.empty(length + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % ALIGNMENT
    return np.ndarray(shape, dtype, memory, start)
