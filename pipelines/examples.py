"""An `ExampleSource` as an input. A block is a batch, or a part of a large one."""

import hashlib
import threading
from typing import Callable, Dict, Iterator, List, Optional, Set

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives import roles
from gradwire.errors import DataError, TrainingError, UsageError
from gradwire.pipelines.io.bad_records import require_most_readable
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order, Places, Schedule
from gradwire.pipelines.source import BulkSource, ExampleSource
from gradwire.pipelines.transport.stream import (
    Batch,
    Block,
    Input,
    Route,
    Stopped,
    Stream,
    aligned_empty,
)
from gradwire.runtime import threads_per_rank

OnSkip = Callable[[str], None]

_BLOCK_BYTES = 8 << 20
# Bad records in a row, by whether the data is shuffled. In stored order, faults come together.
_LONGEST_RUN = {True: 32, False: 200}
_RUNS_BEFORE_A_SHARE = 4


class ExampleInput(Input):
    """`on_skip` hears once of each bad record that this rank meets. Without it, they are errors."""

    def __init__(
        self,
        source: ExampleSource,
        order: Order,
        on_skip: Optional[OnSkip] = None,
        threads: Optional[int] = None,
    ) -> None:
        self.source, self.order, self._on_skip = source, order, on_skip
        self.threads, self.trains = threads or threads_per_rank(), not order.keep_remainder
        self.dtypes = [dtype for dtype, _ in source.signature.values()]
        self.terms = {
            "number of examples": len(source),
            "form of an example": str(source.signature),
            **order._asdict(),
        }
        is_whole = not order.keep_remainder and on_skip is None
        self.rows = order.batch_size if is_whole else None
        self._lock = threading.Lock()
        self._told: Set[str] = set()

    def route(self, split: Split) -> Route:
        self.schedule(split.shards)
        return Route(split)

    def schedule(self, shards: int, position: int = 0) -> Schedule:
        return Schedule(len(self.source), self.order, shards, position)

    def stream(self, position: int, route: Route, rank: int, stopped: Stopped) -> Stream:
        return _ExampleStream(self, self.schedule(route.split.shards, position), stopped)

    def position_after(self, steps: int, shards: int) -> int:
        return self.schedule(shards).step(steps - 1).next_position if steps else 0

    def shaped(self, arrays: List[tf.Tensor]) -> Dict[str, tf.Tensor]:
        for tensor, (_, shape) in zip(arrays, self.source.signature.values()):
            tensor.set_shape([self.rows, *shape])
        return dict(zip(self.source.signature, arrays))

    def finish(self, batch: Dict[str, tf.Tensor]) -> Dict[str, tf.Tensor]:
        return self.source.finish(dict(batch))

    def skip(self, error: DataError) -> str:
        if self._on_skip is None:
            raise error
        with self._lock:
            if str(error) not in self._told:
                self._told.add(str(error))
                self._on_skip(str(error))
        return str(error)


class _ExampleStream(Stream):
    """A block's arrays are the positions, then the source's. Its note has the faults, by row."""

    def __init__(self, input: ExampleInput, schedule: Schedule, stopped: Stopped) -> None:
        self._input, self._source, self._is_shared = input, input.source, roles.world_size() > 1
        self._schedule, self._stopped, size = schedule, stopped, schedule.order.batch_size
        row_bytes = sum(np.dtype(spec).itemsize for spec in self._source.signature.values())
        self._parts = np.array_split(range(size), min(size, 1 + size * row_bytes // _BLOCK_BYTES))

    def read(self, number: int) -> Optional[Block]:
        schedule = self._schedule
        in_shard, shard = divmod(number, schedule.shards)
        step, part = divmod(in_shard, len(self._parts))
        if schedule.steps is not None and step >= schedule.steps:
            return None
        return Block(schedule.places(step, shard, self._parts[part]))

    def make(self, number: int, raw: Block) -> Block:
        places, signature = Places(*raw.arrays), self._source.signature
        count, faults = len(places.examples), {}
        columns = {
            key: aligned_empty([count, *spec[1]], spec[0]) for key, spec in signature.items()
        }
        if isinstance(self._source, BulkSource) and count:
            arrays = self._source.load_many(places.examples, self._schedule.bulk_seeds(places))
            for name, values in arrays.items():
                columns[name][:] = values
            return Block([places.positions, *columns.values()], {})
        for row, (position, index) in enumerate(zip(*map(np.ndarray.tolist, places))):
            if self._stopped():
                return Block([])
            if self._is_shared:
                cc_ops.give_way()
            try:
                example = self._example(index, self._schedule.seed(position, index))
            except DataError as error:
                faults[row] = self._input.skip(error)
                continue
            for name, column in columns.items():
                column[row] = example[name]
        whole = [places.positions, *columns.values()]
        return Block([np.delete(each, [*faults], 0) for each in whole] if faults else whole, faults)

    def batches(self, blocks: Iterator[Block]) -> Iterator[Batch]:
        tally = _HoleCount(self._schedule.order.shuffle)
        for number, parts in enumerate(zip(*[blocks] * len(self._parts))):
            if not all(part.arrays for part in parts):  # It was stopped while it was made.
                return
            for part in parts:
                tally.add(len(part.arrays[0]), part.note)
            positions, *arrays = map(_joined, zip(*(part.arrays for part in parts)))
            holes = [_number_of(fault) for part in parts for fault in part.note.values()]
            step = self._schedule.step(number)
            if holes or len(positions):
                holes_array = np.array(holes, np.int64)
                yield Batch(arrays, step.next_position, positions, holes_array, step.dropped)

    def _example(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        try:
            example = self._source.load(index, seed)
        except (StopIteration, tf.errors.OutOfRangeError) as error:
            # TensorFlow's loops would take these for the end of the data.
            raise TrainingError(f"Loading example {index} raised {error!r}.") from error
        # NumPy would otherwise broadcast or cast a wrong array into the row, in silence.
        for name, (dtype, shape) in self._source.signature.items():
            value = np.asarray(example[name]) if name in example else None
            if value is None or value.shape != tuple(shape) or not _fits(value, dtype):
                got = "missing" if value is None else f"{value.dtype} {value.shape}"
                raise UsageError(
                    f"{type(self._source).__name__} declares {name!r} as {np.dtype(dtype)} "
                    f"{tuple(shape)}, but in example {index} it is {got}."
                )
        return example


class _HoleCount:
    """Counts a compute rank's holes in their order, so where it ends a job depends on no loader."""

    def __init__(self, is_shuffled: bool) -> None:
        self._longest_run = _LONGEST_RUN[is_shuffled]
        self._read = self._skipped = self._run = 0

    def add(self, loaded: int, faults: Dict[int, str]) -> None:
        if loaded and not faults:  # Bulk sources have too many rows for the loop.
            self._read, self._run = self._read + loaded, 0
            return
        for row in range(loaded + len(faults)):
            self._read += 1
            if row not in faults:
                self._run = 0
                continue
            self._skipped, self._run = self._skipped + 1, self._run + 1
            last = f"The last: {faults[row]}"
            if self._run >= self._longest_run:
                raise DataError(
                    f"{self._run} records in a row cannot be read. Has the data been moved? {last}"
                )
            if self._read >= _RUNS_BEFORE_A_SHARE * self._longest_run:
                require_most_readable(self._skipped, self._read, "examples", last)


def _joined(parts: List[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    shape = [sum(map(len, parts)), *parts[0].shape[1:]]
    return np.concatenate(parts, out=aligned_empty(shape, parts[0].dtype))


def _number_of(fault: str) -> int:
    """Its message names a bad record. An index does not, since many crops come from one image."""
    return int.from_bytes(hashlib.blake2b(ascii(fault).encode(), digest_size=7).digest(), "little")


def _fits(value: np.ndarray, dtype: np.dtype) -> bool:
    return bool(np.can_cast(value.dtype, dtype, "same_kind"))
