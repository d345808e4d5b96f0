"""Trains a model function on all ranks, from the start or from its newest checkpoint.

The loop calls the model function itself and not through `tf.estimator.Estimator`, whose NaN check,
early return and checkpoints each see one rank only.
"""

import array
import contextlib
import functools
import hashlib
import statistics
import time
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Set

import tensorflow.compat.v1 as tf

from gradwire.checkpoints.checkpointer import Checkpointer
from gradwire.checkpoints.pacing import AsynchronousPacing, LockstepPacing
from gradwire.checkpoints.weights import WeightsReader
from gradwire.collectives.group import Group
from gradwire.collectives.replicas import Replicas
from gradwire.errors import TrainingError
from gradwire.estimators.loop.history import History, Point, merge
from gradwire.estimators.task import Task
from gradwire.estimators.train_op import Signals, divergence_in
from gradwire.graphs import load_all, per_graph, session_config
from gradwire.jobs.spec import Settings
from gradwire.pipelines.io.events import EventFile
from gradwire.pipelines.transport.feed import Feed
from gradwire.pipelines.transport.loading import require_most_readable
from gradwire.pipelines.transport.position import DataPositions

KEPT_CHECKPOINTS = 3
_POINTS_PER_JOB = 200
_SUMMARY_STEPS = 100
_UNTYPICAL_STEPS = 2

OnStep = Callable[[Point, int], None]
"""Takes each applied step, and the step at which the job will end."""

Evaluate = Callable[[int, bool], Optional[Dict[str, Optional[float]]]]
"""Takes a saved step, and whether this rank wants it scored. Returns its metrics, if all do."""


class Trained(NamedTuple):
    first_step: int
    steps: int
    is_finished: bool
    """False after SIGTERM or at a pause."""
    skipped_steps: int
    dropped_examples: int
    step_seconds: Optional[float]
    """The median of the steps that this run took."""
    weights_sha256: List[str]
    input_wait_share: Optional[float]
    """Of this run's steps, on the rank that waited longest."""
    skipped_records: int
    """That this run met. Each counts once, however many examples it has cost."""
    skipped_examples: int
    read_examples: int
    """By this run's ranks, with the skipped ones."""


class _Graph:
    """The training graph, built in the default one."""

    def __init__(self, task: Task, feed: Feed, settings: Settings) -> None:
        tf.set_random_seed(settings.seed)
        self.step = tf.train.get_or_create_global_step()
        batch = feed.dequeue()
        (self.position,) = per_graph(DataPositions).variables
        features, labels = task.training_inputs(batch.arrays)
        self.spec = task.model_fn(features, labels, tf.estimator.ModeKeys.TRAIN, task.params)
        signals = per_graph(Signals)
        self.fetches = {
            "train": self.spec.train_op,
            "loss": self.spec.loss,
            "applied": signals.applied,
            "traffic": (*signals.traffic, signals.row_bytes),
            "input": (batch.next_position, batch.dropped, batch.holes, batch.waited_seconds),
        }
        self.skipped = signals.scaler.skipped_steps if signals.scaler else tf.constant(0)
        self.dropped = tf.Variable(
            0, trainable=False, name="gradwire_dropped_examples", dtype=tf.int64
        )
        tf.summary.scalar("loss", self.spec.loss)
        tf.summary.scalar("gradient_bytes_sent", signals.traffic.sent)
        if signals.scaler:
            tf.summary.scalar("loss_scale", signals.scaler.loss_scale)
        self.summaries = tf.summary.merge_all()
        self.weights = sorted(tf.trainable_variables(), key=lambda variable: variable.name)
        self.pacing: Optional[AsynchronousPacing] = None
        if per_graph(Replicas).is_asynchronous:
            self.pacing = AsynchronousPacing(settings.checkpoint_every)


def train(
    task: Task,
    feed: Feed,
    settings: Settings,
    model_dir: Path,
    init_from: Optional[Path],
    on_step: OnStep,
    pause_after: Callable[[int], Optional[int]] = lambda step: None,
    evaluate: Optional[Evaluate] = None,
) -> Trained:
    """Trains to the end, or until SIGTERM or a pause.

    Args:
        init_from: gives the first weights of a job that has no checkpoint yet.
        pause_after: from the step that this run starts at, the one at which it saves and returns.
        evaluate: for each checkpoint before the last.
    """
    with tf.Graph().as_default():
        graph = _Graph(task, feed, settings)
        first_weights = WeightsReader()
        checkpointer = Checkpointer(model_dir, KEPT_CHECKPOINTS)
        with tf.train.SingularMonitoredSession(
            list(graph.spec.training_hooks), graph.spec.scaffold, config=session_config()
        ) as monitored:
            session = monitored.raw_session()

            def start_anew() -> None:
                if init_from is not None:
                    load = functools.partial(first_weights.restore, session, init_from)
                    checkpointer.take_from_first(session, load)
                task.start(session, feed.source, has_weights=init_from is not None)

            resumed = checkpointer.restore(session, start_anew)
            loop = _Loop(graph, monitored, checkpointer, feed, settings, model_dir, evaluate)
            first_step = loop.step
            saved_step = loop.run(on_step, pause_after(first_step), is_saved=resumed)
            digest = hashlib.sha256()
            for value in session.run(graph.weights):
                digest.update(value.tobytes())
            counts = sorted(loop.faults), loop.skipped, loop.read
            mine = digest.hexdigest(), loop.wait_share, loop.is_finished, *counts
            by_rank = checkpointer.channel.allgather(session, mine)
            digests, shares, finished, faults, skipped, read = zip(*by_rank)
            return Trained(
                first_step,
                saved_step,
                all(finished),
                int(session.run(graph.skipped)),
                loop.dropped,
                statistics.median(loop.seconds) if loop.seconds else None,
                list(digests),
                None if None in shares else max(shares),
                len(set().union(*faults)),
                sum(skipped),
                sum(read),
            )


class _Loop:
    """Ranks that step together decide from values that all of them share, and need no vote."""

    def __init__(
        self,
        graph: _Graph,
        monitored: tf.train.SingularMonitoredSession,
        checkpointer: Checkpointer,
        feed: Feed,
        settings: Settings,
        model_dir: Path,
        evaluate: Optional[Evaluate],
    ) -> None:
        self._graph, self._monitored, self._checkpointer = graph, monitored, checkpointer
        self._session = monitored.raw_session()
        self._feed, self._settings, self._evaluate = feed, settings, evaluate
        self._group = Group()
        self.step, self.dropped = map(int, self._session.run([graph.step, graph.dropped]))
        self._position = feed.start_position(self._session, graph.position)
        self.faults: Set[int] = set()
        self.skipped = self.read = 0
        self._waited = self._timed = 0.0
        self.seconds = array.array("f")
        self._model_dir = model_dir
        self._history = History(model_dir, self.step)
        self._recent: List[Point] = []
        self._writer: Optional[EventFile] = None

    @property
    def wait_share(self) -> Optional[float]:
        return self._waited / self._timed if self._timed else None

    @property
    def is_finished(self) -> bool:
        return self.step >= self._last_step()

    def run(self, on_step: OnStep, pause_at: Optional[int], is_saved: bool) -> int:
        """Returns the step of the last checkpoint."""
        pacing = self._graph.pacing or LockstepPacing(
            self._settings.checkpoint_every, self._checkpointer.channel
        )
        pacing.start(self._session, self.step, is_saved, self._save)
        if is_saved:
            self._evaluate_saved(self.step)  # The last run may have ended before it could.
        last_step = self._last_step()
        steps_per_point = max(1, last_step // _POINTS_PER_JOB)
        while self.step < last_step and self.step != pause_at:
            point = self._take_step()
            if point is None:
                last_step = self._last_step()
                continue
            self._recent.append(point)
            on_step(point, last_step)
            if self.step % steps_per_point == 0:
                self._record()
            if pacing.after_step(self.step):
                break
        saved_step = pacing.finish(self.step)
        if self._writer:
            self._writer.close()
        return saved_step

    def _last_step(self) -> int:
        """Under `--epochs` it comes nearer with each skipped step, which uses up a batch."""
        if self._settings.epochs is None:
            return int(self._settings.params["steps"])
        return self.step + self._feed.steps_left(self._position, self._settings.epochs)

    def _take_step(self) -> Optional[Point]:
        """Returns None for a step that loss scaling skipped."""
        started, graph = time.perf_counter(), self._graph
        fetches: Dict[str, Any] = dict(graph.fetches)
        if self._group.rank == 0 and self.step % _SUMMARY_STEPS == 0:
            fetches["summaries"] = graph.summaries
        try:
            values = self._monitored.run(fetches)
        except tf.errors.InvalidArgumentError as error:
            message = divergence_in(error)
            if message is None:
                raise
            raise TrainingError(message) from None
        seconds = time.perf_counter() - started
        position, dropped, holes, waited = values["input"]
        self._position, self.dropped = int(position), self.dropped + int(dropped)
        self.faults.update(holes.tolist())
        self.skipped += len(holes)
        self.read += self._settings.params["batch_size"]
        if len(self.seconds) >= _UNTYPICAL_STEPS:  # The first wait for the queues to start.
            self._waited, self._timed = self._waited + waited, self._timed + seconds
        if not values["applied"]:
            return None
        if "summaries" in values:
            self._summary_writer().add_summary(values["summaries"], self.step)
        self.step += 1
        self.seconds.append(seconds)
        rate = self._settings.params["batch_size"] * self._group.size / seconds
        sent, dense, received, rows = map(float, values["traffic"])
        loss = float(values["loss"])
        return Point(self.step, 1, loss, seconds, rate, sent, dense, received, seconds, rows)

    def _summary_writer(self) -> EventFile:
        if self._writer is None:
            self._writer = EventFile(self._model_dir)
            graph = self._session.graph.as_graph_def(add_shapes=True)
            self._writer.add(0, graph_def=graph.SerializeToString())
            # Tells TensorBoard to drop the steps that a killed run took after its checkpoint.
            self._writer.add(self.step, session_log=tf.SessionLog(status=tf.SessionLog.START))
        return self._writer

    def _record(self) -> None:
        if self._recent:
            self._history.add(merge(self._recent))
            self._recent = []

    def _save(self, step: int) -> None:
        if self.is_finished:  # A run may be too short for the pipeline's own limits.
            require_most_readable(self.skipped, self.read, "examples")
        self._record()
        graph = self._graph
        load_all(self._session, [(graph.position, self._position), (graph.dropped, self.dropped)])
        self._save_curves()
        self._checkpointer.save(self._session, step)
        self._evaluate_saved(step)

    def _evaluate_saved(self, step: int) -> None:
        if self._evaluate is None:
            return
        is_new = all(each.step != step for each in self._history.evaluations)
        metrics = self._evaluate(step, is_new and step < self._last_step())
        if metrics is not None:
            self._history.add_evaluation(step, metrics)
            self._save_curves()

    def _save_curves(self) -> None:
        if self._group.rank == 0:
            # Training does not need it, and on a full disk the checkpoint says what is wrong.
            with contextlib.suppress(OSError):
                self._history.save()
