"""The training batches of a rank, from a pipeline or from `input_fn`, and its place in them."""

import abc
import functools
import itertools
import time
import zlib
from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Set

import tensorflow.compat.v1 as tf

from gradwire.checkpoints.inputs import SavedInput, reads_csv
from gradwire.checkpoints.variables import Saveables
from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.graphs import HOST, load_all
from gradwire.pipelines.io.bad_records import require_most_readable
from gradwire.pipelines.transport.feed import Feed
from gradwire.rank_state import rank_state
from gradwire.training import datasets
from gradwire.training.datasets import Feeds
from gradwire.training.input_order import Batch, InputOrder, dealt, leave, read_batches
from gradwire.training.task import Task

REPLAY_SECONDS = 120.0
"""A job that has trained for longer also saves its iterators, in place of reading again."""


class Counts(NamedTuple):
    """Of one rank. All but `dropped` cover this run alone."""

    dropped: int = 0
    read: int = 0
    """Examples, with the skipped ones."""
    skipped: int = 0
    bad_records: Set[int] = set()  # noqa: RUF012 - never changed.


class BatchReceipt(NamedTuple):
    examples: int
    waited_seconds: float


class TrainingInput(SavedInput, abc.ABC):
    """Built first in the training graph."""

    features: Any
    labels: Any
    fetches: Any
    """To fetch with each batch, for `took`."""
    counts = Counts()
    has_ended = False
    """Set by the loop."""

    @abc.abstractmethod
    def start(self, session: tf.Session) -> None:
        """Once the variables are restored."""

    def next_feeds(self) -> Optional[Feeds]:
        """Before each batch. None if the input has ended."""
        return {}

    def leave(self) -> None:
        """In place of `next_feeds`, on a rank that has chosen to stop."""

    @abc.abstractmethod
    def took(self, fetched: Any) -> BatchReceipt:
        """For each batch of a step that has ended, whether it was applied or not."""

    def batches_left(self) -> Optional[int]:
        """Until the last epoch's end, if there is one and that is known."""
        return None

    @abc.abstractmethod
    def before_save(self, session: tf.Session, is_last: bool) -> None:
        """Puts its place into its variables."""


class FeedInput(TrainingInput):
    def __init__(self, task: Task, feed: Feed, epochs: Optional[int]) -> None:
        self._feed, self._epochs, self._batch_size = feed, epochs, task.params["batch_size"]
        batch = feed.dequeue()
        (self._variable,) = rank_state().positions
        self.features, self.labels = task.model_inputs(batch.arrays)
        self.fetches = batch.next_position, batch.dropped, batch.holes, batch.waited_seconds
        self._dropped = tf.Variable(
            0, trainable=False, name="gradwire_dropped_examples", dtype=tf.int64
        )

    def start(self, session: tf.Session) -> None:
        self._position = self._feed.start_position(session, self._variable)
        self.counts = Counts(int(session.run(self._dropped)), bad_records=set())

    def took(self, fetched: Any) -> BatchReceipt:
        position, dropped, holes, waited = fetched
        self._position, counts = int(position), self.counts
        counts.bad_records.update(holes.tolist())
        self.counts = counts._replace(
            dropped=counts.dropped + int(dropped),
            read=counts.read + self._batch_size,
            skipped=counts.skipped + len(holes),
        )
        return BatchReceipt(self._batch_size, float(waited))

    def batches_left(self) -> Optional[int]:
        return self._epochs and self._feed.steps_left(self._position, self._epochs)

    def before_save(self, session: tf.Session, is_last: bool) -> None:
        if is_last:  # A run may be too short for the pipeline's own limits.
            require_most_readable(self.counts.skipped, self.counts.read, "examples")
        load_all(session, [(self._variable, self._position), (self._dropped, self.counts.dropped)])


class DatasetInput(TrainingInput):
    """The place is the number of batches that all ranks together have taken.

    A resumed job reads up to there again. That is exact for any repeatable data set, also at
    another rank count. But it takes time, so a long job saves the iterators too, if TensorFlow can.
    """

    def __init__(
        self, task: Task, group: Group, epochs: Optional[int], say: Callable[[str], None]
    ) -> None:
        self._group = group
        self._epochs, self._say_once = epochs, functools.lru_cache()(say)
        self._batch_size = task.params["batch_size"]
        self._order = InputOrder(task, datasets.Modes.TRAIN, (group.rank, group.size))
        dataset = self._order.dataset
        self._is_fed = not datasets.shards_itself(task) and not self._order.align(group)
        # An iterator's state fits only the data set that it was taken from.
        described = ascii([task.params["data"], self._batch_size, epochs])
        self._key = zlib.crc32(described.encode(), self._is_fed)
        with tf.name_scope("gradwire_input"), tf.device(HOST):
            self._is_endless = datasets.is_endless(dataset)
            self._skipped = tf.placeholder(tf.int64, [])
            dataset = dataset.repeat(epochs) if epochs else dataset
            if datasets.shards_itself(task):
                dataset = dataset.skip(self._skipped // group.size)
            elif not self._is_fed:
                dataset = dataset.skip(self._skipped).shard(group.size, group.rank)
            self._iterator = tf.data.make_initializable_iterator(dataset.prefetch(2))
            asked_at = tf.timestamp()
            with tf.control_dependencies([asked_at]):
                element = self._iterator.get_next()
            self._next = tf.nest.flatten(element, expand_composites=True)
            if self._is_fed:  # A control dependency on the iterator's own would use up a batch.
                element = tf.nest.map_structure(tf.identity, element, expand_composites=True)
            self.features, self.labels = datasets.split_element(element)
            examples = datasets.count_examples(self.features)
            with tf.control_dependencies([examples]):
                self.fetches = examples, tf.timestamp() - asked_at
            state = tf.data.experimental.make_saveable_from_iterator(self._iterator)
        self._state = None if reads_csv() else Saveables([state], saves=True, restores=True)
        self._serialized = [spec.tensor.op for spec in state.specs]
        # The batches taken, their size, `_key`, and the milliseconds that training has taken.
        self._place = tf.Variable(
            [0] * 4, trainable=False, name="gradwire_input_place", dtype=tf.int64
        )
        self._is_restored = self._saves_state = self._is_dealt = False
        self._waited = 0.0

    def restore(self, session: tf.Session, prefix: str) -> None:
        # Only rank 0 has its variables yet, and these files may be gone when `start` is called.
        if self._state is not None:
            session.run(self._iterator.initializer, {self._skipped: 0})
            try:
                self._state.restore(session, prefix)
                self._is_restored = True
            except UsageError:  # The data set has changed, so `start` reads it again.
                pass

    def start(self, session: tf.Session) -> None:
        place: List[int] = session.run(self._place).tolist()
        batches, batch_size, key, milliseconds = place
        self._batches = batches * batch_size // self._batch_size
        self._began = time.monotonic() - milliseconds / 1000
        if self._epochs and session.run(self._is_endless):
            raise UsageError(
                "--epochs counts passes over input_fn's data set, which repeats for ever. Leave "
                ".repeat() out, or give --steps."
            )
        is_restored = self._is_restored and key == self._key
        if not is_restored:
            session.run(self._iterator.initializer, {self._skipped: self._batches})
        if self._is_fed:
            self._mine = self._share(session, 0 if is_restored else self._batches)

    def _share(self, session: tf.Session, skipped: int) -> Iterator[Optional[Batch]]:
        """This rank's batches, after so many of all ranks'."""
        group = self._group
        is_sharded, batches = self._order.is_sharded(read_batches(session, self._next), group)
        if is_sharded:
            return itertools.islice(batches, skipped // group.size, None)
        if rank_state().is_asynchronous:  # Its ranks never wait for each other.
            return itertools.islice(batches, skipped + group.rank, None, group.size)
        self._is_dealt = True
        note = (
            "input_fn gives each rank other batches, so rank 0 sends its own, and the others' are "
            'not used. If it shuffles, seed it from params["seed"]. If it takes a shard, let it '
            "ask hvd.rank() and hvd.size(), or an input_context."
        )
        return dealt(itertools.islice(batches, skipped, None), group, lambda: self._say_once(note))

    def next_feeds(self) -> Optional[Feeds]:
        if not self._is_fed:
            return {}
        started = time.perf_counter()
        batch = next(self._mine, None)
        self._waited += time.perf_counter() - started
        return None if batch is None else dict(zip(self._next, batch))

    def leave(self) -> None:
        if self._is_dealt:
            leave(self._group)

    def took(self, fetched: Any) -> BatchReceipt:
        self._batches += self._group.size
        self.counts = self.counts._replace(read=self.counts.read + int(fetched[0]))
        waited, self._waited = self._waited, 0.0
        return BatchReceipt(int(fetched[0]), float(fetched[1]) + waited)

    def before_save(self, session: tf.Session, is_last: bool) -> None:
        seconds = time.monotonic() - self._began
        place = [self._batches, self._batch_size, self._key, int(1000 * seconds)]
        load_all(session, [(self._place, place)])
        # Before the first step, and where the input has ended, a batch was read and not used.
        self._saves_state = seconds > REPLAY_SECONDS and self.counts.read > 0 and not self.has_ended

    def save(self, session: tf.Session, prefix: str) -> None:
        if self._state is None or not self._saves_state:
            return
        try:
            session.run(self._serialized)
        except tf.errors.OpError:  # As with a generator, or random ops in `map`.
            self._state = None
        else:
            self._state.save(session, prefix)
