"""The training batches of a rank, and its place in them."""

import abc
import contextlib
import zlib
from typing import Any, Callable, NamedTuple, Optional, Set

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.checkpoints.inputs import SavedInput
from gradwire.checkpoints.variables import Saveables
from gradwire.errors import UsageError
from gradwire.graphs import load_all, run_bare
from gradwire.pipelines.datasets.input import DatasetInput
from gradwire.pipelines.datasets.random_state import GLOBAL
from gradwire.pipelines.datasets.running import Bookmark
from gradwire.pipelines.examples import ExampleInput
from gradwire.pipelines.io.bad_records import require_most_readable
from gradwire.pipelines.order import Schedule
from gradwire.pipelines.transport.feed import Feed
from gradwire.rank_state import rank_state
from gradwire.training import datasets
from gradwire.training.task import Task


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
    """Built in the training graph, before the model."""

    features: Any
    labels: Any
    fetches: Any
    """To fetch with each batch, for `took`."""
    counts = Counts()

    @abc.abstractmethod
    def start(self, session: tf.Session, say: Callable[[str], None]) -> None:
        """Once the variables are restored."""

    @abc.abstractmethod
    def took(self, fetched: Any) -> BatchReceipt:
        """For each batch of a step that has ended, whether it was applied or not."""

    def batches_left(self, epochs: int) -> Optional[int]:
        """Until the last epoch's end, if that is known."""
        return None

    @abc.abstractmethod
    def before_save(self, session: tf.Session, is_last: bool) -> None:
        """Puts its place into its variables."""


def training_input(task: Task, feed: Feed) -> TrainingInput:
    if isinstance(feed.input, ExampleInput):
        return _FromExamples(task, feed, feed.input)
    assert isinstance(feed.input, DatasetInput)
    return _FromDataset(task, feed, feed.input)


class _FromExamples(TrainingInput):
    def __init__(self, task: Task, feed: Feed, input: ExampleInput) -> None:
        self._feed, self._input, self._batch_size = feed, input, task.params["batch_size"]
        batch = feed.dequeue()
        (self._variable,) = rank_state().positions
        self.features, self.labels = task.model_inputs(input.finish(batch.arrays))
        self.fetches = batch.next_position, batch.dropped, batch.holes, batch.waited_seconds
        self._dropped = tf.Variable(
            0, trainable=False, name="gradwire_dropped_examples", dtype=tf.int64
        )

    def start(self, session: tf.Session, say: Callable[[str], None]) -> None:
        self._position = self._feed.start_position(session, self._variable)
        self.counts = Counts(int(run_bare(session, self._dropped)), bad_records=set())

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

    def batches_left(self, epochs: int) -> Optional[int]:
        length, order = len(self._input.source), self._input.order._replace(epochs=epochs)
        return Schedule(length, order, self._feed.split.shards, self._position).steps

    def before_save(self, session: tf.Session, is_last: bool) -> None:
        if is_last:  # A run may be too short for the pipeline's own limits.
            require_most_readable(self.counts.skipped, self.counts.read, "examples")
        load_all(session, [(self._variable, self._position), (self._dropped, self.counts.dropped)])


class _FromDataset(TrainingInput):
    """The place is the number of batches that all ranks together have taken.

    That is exact for any repeatable data set, also at another rank count. A rank's own file holds
    a bookmark, and only saves time.
    """

    def __init__(self, task: Task, feed: Feed, input: DatasetInput) -> None:
        self._input, self._batch_size = input, task.params["batch_size"]
        # The batches taken, their size, and the two numbers of `_mark`.
        self._place = tf.Variable(
            [0] * 4, trainable=False, name="gradwire_input_place", dtype=tf.int64
        )
        described = ascii([task.params["data"], self._batch_size, input.is_chunked])
        self._mark = zlib.crc32(described.encode()), input.checksum or 0
        self._lanes = input.route(feed.split).lanes
        # The data set's fingerprint, and the bookmark's two fields.
        self._bookmark = tf.Variable([""] * 3, False, [], name="gradwire_bookmark")
        self._file = Saveables([self._bookmark], saves=True, restores=True)
        batch = feed.dequeue(self._saved_position)
        self.features, self.labels = datasets.split_element(batch.arrays)
        examples = datasets.count_examples(self.features)
        self.fetches = batch.next_position, examples, batch.waited_seconds

    def start(self, session: tf.Session, say: Callable[[str], None]) -> None:
        self._position = self._saved_position(session)
        if self._input.checksum:  # Or a hook would draw the very numbers that a generator does.
            GLOBAL.take_state(GLOBAL.branch())
        key, checksum = run_bare(session, self._place).tolist()[2:]
        for place in self._input.unrepeatable:
            say(f"Timing decides input_fn's batches, in {place}. So a resume is not exact.")
        if key == self._mark[0] and 0 != checksum != self._mark[1] != 0:
            say(
                "input_fn starts with other data than in the job's last run, so this resume is not "
                'exact. If it shuffles in Python, seed that from params["seed"].'
            )

    def took(self, fetched: Any) -> BatchReceipt:
        self._position, examples = int(fetched[0]), int(fetched[1])
        self.counts = self.counts._replace(read=self.counts.read + examples)
        return BatchReceipt(examples, float(fetched[2]))

    def before_save(self, session: tf.Session, is_last: bool) -> None:
        load_all(session, [(self._place, [self._position, self._batch_size, *self._mark])])

    def save(self, session: tf.Session, prefix: str) -> None:
        taken = self._position // self._lanes
        usable = [mark for mark in self._input.bookmarks or () if 0 < mark.elements <= taken]
        if usable:
            fields = [b"%d" % self._input.fingerprint(), b"%d" % usable[-1][0], usable[-1].state]
            load_all(session, [(self._bookmark, np.array(fields, object))])
            self._file.save(session, prefix)
            run_bare(session, self._bookmark.initializer)

    def restore(self, session: tf.Session, prefix: str) -> None:
        with contextlib.suppress(UsageError):  # The file has something else, and is not needed.
            self._file.restore(session, prefix)
            fingerprint, elements, state = run_bare(session, self._bookmark)
            if self._input.bookmarks is not None and int(fingerprint) == self._input.fingerprint():
                self._input.bookmarks.append(Bookmark(int(elements), state))

    def _saved_position(self, session: tf.Session) -> int:
        batches, batch_size = run_bare(session, self._place).tolist()[:2]
        return int(batches * batch_size // self._batch_size)
