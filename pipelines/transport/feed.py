"""Brings a source's batches into the default graph, from this rank or from preprocessing ranks."""

import itertools
import os
from pathlib import Path
from typing import Callable, Dict, Iterable, Iterator, NamedTuple, Optional

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.graphs import HOST, ArrayLike, DTypeLike
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order, Schedule
from gradwire.pipelines.source import ExampleSource
from gradwire.pipelines.transport.distributor import Distributor
from gradwire.pipelines.transport.loading import Loader, OnSkip
from gradwire.pipelines.transport.rounds import Arrangement
from gradwire.pipelines.transport.rows import Assembler, Batch
from gradwire.pipelines.transport.runners import FeedingRunner, Items, summarize_fullness
from gradwire.rank_state import rank_state
from gradwire.runtime import threads_per_rank

# Horovod makes one transfer at a time, so a gradient can wait for a whole round of blocks. These
# take a few milliseconds through shared memory, and at 1 Gb/s.
SHARED_MEMORY_BLOCK_BYTES = 4 << 20
NETWORK_BLOCK_BYTES = 512 << 10

_FEWEST_ROWS_WORTH_A_ROUND = 16
_UNKNOWN_POSITION = -1
_POLL_SECONDS = 0.005


class FeedOptions(NamedTuple):
    """How the examples are brought. None of it changes which ones, or their order."""

    threads: Optional[int] = None
    """That load, on each rank that does. By default one for each of its cores."""

    queued_batches: int = 4

    block_bytes: Optional[int] = None
    """The most that all preprocessors together send in one round, but at least an example each."""

    on_skip: Optional[OnSkip] = None
    log_dir: Optional[Path] = None


class Delivered(NamedTuple):
    """One batch, as tensors. See `rows.Batch` and `schedule.Step`."""

    arrays: Dict[str, tf.Tensor]
    positions: tf.Tensor
    holes: tf.Tensor
    next_position: tf.Tensor
    dropped: tf.Tensor
    waited_seconds: tf.Tensor


def rows_per_block(split: Split, batch_size: int, row_bytes: int, block_bytes: int) -> int:
    """A round holds no more than a step needs either, so that it never takes long to load."""
    senders = max(1, split.preprocessors)
    needed = max(_FEWEST_ROWS_WORTH_A_ROUND, batch_size * split.shards)
    return max(1, min(block_bytes // (row_bytes * senders), -(-needed // senders)))


def uses_network() -> bool:
    """Every rank finds the same, as all were started with one list of transports."""
    is_one_host = roles.world_size() == roles.world_local_size()
    return not is_one_host or "tcp" in os.environ.get("OMPI_MCA_btl", "")


def default_block_bytes() -> int:
    return NETWORK_BLOCK_BYTES if uses_network() else SHARED_MEMORY_BLOCK_BYTES


class Feed:
    """Every rank makes one, which gives the ranks their roles."""

    def __init__(
        self, source: ExampleSource, order: Order, split: Split, options: FeedOptions
    ) -> None:
        self.source = source
        self._order, self._options, self._length = order, options, len(source)
        self._loader = Loader(source, options.threads or threads_per_rank(), options.on_skip)
        self._rank = Group.of_all_ranks().rank
        self._split, self._distributor = split, None
        self._schedule(0)
        # A local pipeline fits in beside any other, unless it is to train an ensemble.
        if split.preprocessors or (split.is_ensemble and not order.keep_remainder):
            roles.assign(roles.Roles(self.split.compute_ranks, split.is_ensemble))
        if split.preprocessors:
            row_bytes = self._loader.row_type.itemsize
            block_bytes = options.block_bytes or default_block_bytes()
            rows = rows_per_block(split, order.batch_size, row_bytes, block_bytes)
            arrangement = Arrangement(split, self._rank, rows, row_bytes)
            self._distributor = Distributor(arrangement, self._loader, order, options.log_dir)

    @property
    def split(self) -> Split:
        assigned = roles.current()
        if self._split.preprocessors or assigned is None:
            return self._split
        return self._split._replace(ranks=assigned.compute_ranks)

    @property
    def computes(self) -> bool:
        return self._rank < self.split.compute_ranks

    def close(self) -> None:
        """Compute ranks end the pipeline, and dedicated preprocessors return once they have."""
        if self._distributor is not None:
            self._distributor.close()

    def dequeue(self, resume: Optional[str] = "position") -> Delivered:
        """Builds the queue `to_compute` and its runner.

        Args:
            resume: where a session starts. "position" is after the last batch that was dequeued,
                if a checkpoint has kept that; else it is as with "step", which takes one batch
                for each global step. None is the start of the data.
        """
        if not self.computes:
            raise UsageError(
                f"Rank {self._rank} is a dedicated preprocessor, and gets no batches. Leave the "
                'script there once `pipeline.take_role()` returns "preprocessor", or pass '
                "also_compute=True."
            )
        signature, capacity = self._loader.source.signature, self._options.queued_batches
        dtypes: Dict[str, DTypeLike] = {
            f"array {name}": spec[0] for name, spec in signature.items()
        }
        dtypes.update(dict.fromkeys(("positions", "holes", "next_position", "dropped"), np.int64))
        variable = _position_variable() if resume == "position" else None
        holds = rank_state().input_holds

        def open_items(session: tf.Session, stopped: Callable[[], bool]) -> Items:
            # Without a hook to wait for, the first read shows that the variables are restored.
            for event in list(holds) or [runner.is_wanted]:
                while not event.wait(_POLL_SECONDS):
                    if stopped():
                        return
            position = self.start_position(session, variable) if resume else 0
            for batch in self._batches(position, stopped):
                yield _element(batch)

        with tf.device(HOST), tf.name_scope("gradwire_input"):
            runner = FeedingRunner("to_compute", capacity, dtypes, open_items)
            tf.train.add_queue_runner(runner)
            summarize_fullness("to_compute", runner.queue, capacity)
            # The time also holds that of other ops, so it only counts if the queue was empty.
            asked_at, was_empty = tf.timestamp(), tf.equal(runner.queue.size(), 0)
            with tf.control_dependencies([asked_at, was_empty]):
                element = runner.dequeue()
            next_position = tf.reshape(element["next_position"], [])
            done = [next_position] if variable is None else [variable.assign(next_position)]
            with tf.control_dependencies(done):
                waited = (tf.timestamp() - asked_at) * tf.cast(was_empty, tf.float64)
                return self._delivered(element, waited)

    def start_position(self, session: tf.Session, variable: Optional[tf.Variable]) -> int:
        saved = _value_or_none(session, variable)
        if saved not in (None, _UNKNOWN_POSITION):
            return int(saved or 0)
        steps = _value_or_none(session, tf.train.get_global_step(session.graph))
        return self._schedule(0).step(steps - 1).next_position if steps else 0

    def steps_left(self, position: int, epochs: int) -> int:
        order = self._order._replace(epochs=epochs)
        return Schedule(self._length, order, self.split.shards, position).steps or 0

    def _delivered(self, element: Dict[str, tf.Tensor], waited: tf.Tensor) -> Delivered:
        is_whole = not self._order.keep_remainder and self._options.on_skip is None
        rows = self._order.batch_size if is_whole else None

        def shaped(key: str, *shape: Optional[int]) -> tf.Tensor:
            tensor = tf.identity(element[key])
            tensor.set_shape(shape)
            return tensor

        arrays = {
            name: shaped(f"array {name}", rows, *shape)
            for name, (_, shape) in self._loader.source.signature.items()
        }
        rest = shaped("holes", None), shaped("next_position"), shaped("dropped")
        return Delivered(arrays, shaped("positions", rows), *rest, waited)

    def _schedule(self, position: int) -> Schedule:
        return Schedule(self._length, self._order, self.split.shards, position)

    def _batches(self, position: int, stopped: Callable[[], bool]) -> Iterator[Batch]:
        if self._distributor is not None:
            yield from self._distributor.batches(position, stopped)
            return
        schedule = self._schedule(position)
        shards, shard = schedule.shards, self._rank % schedule.shards
        rows = SHARED_MEMORY_BLOCK_BYTES // self._loader.row_type.itemsize
        span = max(1, min(rows, self._order.batch_size)) * shards
        total = schedule.slots
        starts: Iterable[int] = itertools.count(0, span) if total is None else range(0, total, span)
        slots = (np.arange(start + shard, start + span, shards) for start in starts)
        assembler = Assembler(schedule, shard)
        for block in self._loader.blocks(schedule, slots, stopped):
            yield from assembler.add(block)


def _element(batch: Batch) -> Dict[str, ArrayLike]:
    return {
        **{f"array {name}": values for name, values in batch.arrays.items()},
        "positions": batch.positions,
        "holes": batch.holes,
        "next_position": batch.step.next_position,
        "dropped": batch.step.dropped,
    }


def _position_variable() -> tf.Variable:
    """It is in no collection, so a checkpoint from before the pipeline still restores."""
    with tf.name_scope(None), tf.device(HOST), tf.control_dependencies(None):
        variable = tf.Variable(
            _UNKNOWN_POSITION,
            trainable=False,
            collections=[],
            name="gradwire_data_position",
            dtype=tf.int64,
            use_resource=True,
        )
    rank_state().positions.append(variable)
    return variable


def _value_or_none(session: tf.Session, variable: Optional[tf.Variable]) -> Optional[int]:
    """None for a variable that nothing has initialised."""
    try:
        return None if variable is None else int(session.run(variable))
    except tf.errors.FailedPreconditionError:
        return None
