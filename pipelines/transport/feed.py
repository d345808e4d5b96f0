"""Brings an input's batches into the default graph, from this rank or from others."""

import os
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, NamedTuple, Optional, Union

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.graphs import HOST, DTypeLike, run_bare
from gradwire.pipelines.layout import Split
from gradwire.pipelines.transport.distributor import Distributor
from gradwire.pipelines.transport.runners import FeedingRunner, Items, summarize_fullness
from gradwire.pipelines.transport.stream import Batch, Input, Stopped
from gradwire.rank_state import rank_state

# Horovod makes one transfer at a time, so a gradient can wait for one of blocks. These take a few
# milliseconds through shared memory, and at 1 Gb/s.
SHARED_MEMORY_BLOCK_BYTES = 4 << 20
NETWORK_BLOCK_BYTES = 512 << 10

_UNKNOWN_POSITION = -1
_POLL_SECONDS = 0.005

Resume = Union[None, str, Callable[[tf.Session], int]]


class FeedOptions(NamedTuple):
    """How the examples are brought. None of it changes which ones, or their order."""

    queued_batches: int = 4

    block_bytes: Optional[int] = None
    """The most that all ranks together send in one transfer."""

    log_dir: Optional[Path] = None


class Delivered(NamedTuple):
    """One `Batch`, as tensors."""

    arrays: Any
    next_position: tf.Tensor
    positions: tf.Tensor
    holes: tf.Tensor
    dropped: tf.Tensor
    waited_seconds: tf.Tensor


def uses_network() -> bool:
    """Every rank finds the same, as all were started with one list of transports."""
    is_one_host = roles.world_size() == roles.world_local_size()
    return not is_one_host or "tcp" in os.environ.get("OMPI_MCA_btl", "")


def default_block_bytes() -> int:
    return NETWORK_BLOCK_BYTES if uses_network() else SHARED_MEMORY_BLOCK_BYTES


def take_roles(split: Split, trains: bool = True) -> None:
    """A local pipeline fits in beside any other, unless it is to train an ensemble."""
    if split.preprocessors or (split.is_ensemble and trains):
        roles.assign(roles.Roles(as_it_is(split).compute_ranks, split.is_ensemble))


def group_of(split: Split) -> Group:
    """The ranks that share the work, once they have their roles."""
    if split.preprocessors:
        return Group.of_all_ranks()
    return Group.of_compute_ranks() if split.shards > 1 else Group.alone()


def as_it_is(split: Split) -> Split:
    """A local pipeline is that of the compute ranks, whenever they become fewer."""
    assigned = roles.current()
    if split.preprocessors or assigned is None:
        return split
    return split._replace(ranks=assigned.compute_ranks)


class Feed:
    """Every rank makes one, which gives the ranks their roles."""

    def __init__(self, input: Input, split: Split, options: Optional[FeedOptions] = None) -> None:
        self.input, self._split, self._options = input, split, options or FeedOptions()
        self._rank, self._distributor = Group.of_all_ranks().rank, None
        route, (_, limit, log_dir) = input.route(self.split), self._options
        take_roles(split, input.trains)
        if route.needs_exchange:
            limit = limit or (default_block_bytes() if self.split.shards > 1 else None)
            self._distributor = Distributor(input, route, group_of(split), limit, log_dir)

    @property
    def split(self) -> Split:
        return as_it_is(self._split)

    @property
    def computes(self) -> bool:
        return self._rank < self.split.compute_ranks

    def close(self) -> None:
        """Compute ranks end the pipeline, and dedicated preprocessors return once they have."""
        if self._distributor is not None:
            self._distributor.close()

    def batches(self, position: int = 0, stopped: Stopped = lambda: False) -> Iterator[Batch]:
        """This compute rank's, from `position` on."""
        if self._distributor is not None:
            return self._distributor.batches(position, stopped)
        return self.input.batches(position, self.input.route(self.split), self._rank, stopped)

    def dequeue(self, resume: Resume = "position") -> Delivered:
        """Builds the queue `to_compute` and its runner.

        Args:
            resume: where a session starts. "position" is after the last batch that was dequeued,
                if a checkpoint has kept that; else it is as with "step", which takes one batch
                for each global step. None is the start of the data. A function finds the position.
        """
        if not self.computes:
            raise UsageError(
                f"Rank {self._rank} is a dedicated preprocessor, and gets no batches. Leave the "
                'script there once `pipeline.take_role()` returns "preprocessor", or pass '
                "also_compute=True."
            )
        capacity = self._options.queued_batches
        arrays = [f"array {number}" for number in range(len(self.input.dtypes))]
        dtypes: Dict[str, DTypeLike] = dict(zip(arrays, self.input.dtypes))
        dtypes.update(dict.fromkeys(Batch._fields[1:], np.int64))
        variable = _position_variable() if resume == "position" else None
        holds = rank_state().input_holds

        def open_items(session: tf.Session, stopped: Stopped) -> Items:
            # Without a hook to wait for, the first read shows that the variables are restored.
            for event in list(holds) or [runner.is_wanted]:
                while not event.wait(_POLL_SECONDS):
                    if stopped():
                        return
            if callable(resume):
                position = resume(session)
            else:
                position = self.start_position(session, variable) if resume else 0
            self.input.follow(session)
            for batch in self.batches(position, stopped):
                yield [*batch.arrays, *batch[1:]]

        with tf.device(HOST), tf.name_scope("gradwire_input"):
            runner = FeedingRunner("to_compute", capacity, dtypes, open_items)
            tf.train.add_queue_runner(runner)
            summarize_fullness("to_compute", runner.queue, capacity)
            # The time may also hold that of other ops, so it only counts if the queue was empty.
            asked_at, was_empty = tf.timestamp(), tf.equal(runner.queue.size(), 0)
            with tf.control_dependencies([asked_at, was_empty]):
                element = runner.dequeue()
            next_position = tf.reshape(element["next_position"], [])
            done = [next_position] if variable is None else [variable.assign(next_position)]
            with tf.control_dependencies(done):
                waited = (tf.timestamp() - asked_at) * tf.cast(was_empty, tf.float64)
            with tf.control_dependencies([waited]):  # Or the model's ops may come before the clock.
                element = {key: tf.identity(value) for key, value in element.items()}
            for key, shape in zip(Batch._fields[1:], [(), (None,), (None,), ()]):
                element[key].set_shape(shape)
            shaped = self.input.shaped([element.pop(key) for key in arrays])
            return Delivered(shaped, **element, waited_seconds=waited)

    def start_position(self, session: tf.Session, variable: Optional[tf.Variable]) -> int:
        saved = _value_or_none(session, variable)
        if saved not in (None, _UNKNOWN_POSITION):
            return int(saved or 0)
        steps = _value_or_none(session, tf.train.get_global_step(session.graph))
        return self.input.position_after(steps or 0, self.split.shards)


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
        return None if variable is None else int(run_bare(session, variable))
    except tf.errors.FailedPreconditionError:
        return None
