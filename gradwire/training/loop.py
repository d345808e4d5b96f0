"""Trains a task on all ranks, from the start or from its newest checkpoint.

The loop calls the model function itself and not through `tf.estimator.Estimator`, whose NaN check,
early return and checkpoints each see one rank only.
"""

import array
import contextlib
import enum
import functools
import hashlib
import os
import statistics
import time
import warnings
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.checkpoints.checkpointer import Checkpointer
from gradwire.checkpoints.pacing import AsynchronousPacing, LockstepPacing
from gradwire.collectives.group import Group
from gradwire.collectives.replicas import Replicas
from gradwire.collectives.stop_vote import StopVote
from gradwire.errors import GradwireWarning, TrainingError
from gradwire.graphs import op_of, per_graph, session_config, upstream
from gradwire.models.randomness import follow_key, is_draw
from gradwire.pipelines.io.events import EventFile
from gradwire.pipelines.transport.feed import Feed
from gradwire.runtime.cores import threads_per_rank
from gradwire.runtime.environment import without_defaults
from gradwire.runtime.gpus import gpu_for_rank
from gradwire.training import datasets
from gradwire.training.batch_count import BatchCount
from gradwire.training.first_weights import FirstWeights
from gradwire.training.history import Goal, History, Point, merge
from gradwire.training.layers import FEWEST_STEPS, Layer, LayerProbe
from gradwire.training.model_hooks import ModelHooks, RestoringScaffold
from gradwire.training.moving_statistics import never_updated
from gradwire.training.step_profile import StepProfile
from gradwire.training.task import Metrics, Task, TaskData
from gradwire.training.train_op import counting_once, divergence_in, steps_in
from gradwire.training.training_input import Counts, DatasetInput, FeedInput, TrainingInput

KEPT_CHECKPOINTS = 3
_POINTS_PER_JOB = 200
_SUMMARY_STEPS = 100
_UNTYPICAL_STEPS = 2


class Plan(NamedTuple):
    """How long to train and what to do meanwhile. The number of steps is in the task's params."""

    directory: Path
    epochs: Optional[int] = None
    checkpoint_every: int = 200

    init_from: Optional[Path] = None
    """Gives the first weights of a job that has no checkpoint yet."""

    on_step: Callable[[Point, Optional[int]], None] = lambda point, last_step: None
    """Takes each applied step, and the step at which the job will end, if that is known."""

    pause_after: Callable[[int], Optional[int]] = lambda step: None
    """From the step that this run starts at, the one at which it saves and returns."""

    evaluate: Optional[Callable[[int, bool], Optional[Metrics]]] = None
    """Takes a saved step before the last, and whether this rank wants it scored. Returns its
    metrics, if all do."""

    patience: Optional[int] = None
    """How many evaluations in a row may fail to beat the best."""

    trace_file: Optional[Path] = None
    say: Callable[[str], None] = lambda text: None


class Ending(enum.Enum):
    FINISHED = enum.auto()
    INPUT_ENDED = enum.auto()
    OUT_OF_PATIENCE = enum.auto()
    HOOK_STOPPED = enum.auto()
    INTERRUPTED = enum.auto()
    """By SIGTERM, or at a pause."""


class TrainingSummary(NamedTuple):
    first_step: int
    steps: int
    ending: Ending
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
    step_breakdown: Dict[str, float]
    """Seconds by phase. Empty after too few steps."""
    layers: Sequence[Layer] = ()
    """On rank 0 alone."""


class TrainingGraph:
    """Built in the default graph. Without a `feed`, it reads the task's `input_fn`."""

    def __init__(
        self,
        task: Task,
        feed: Optional[Feed],
        epochs: Optional[int] = None,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        datasets.seed_everything(task.params["seed"])
        self.step = tf.train.get_or_create_global_step()
        self.input: TrainingInput = (
            FeedInput(task, feed, epochs) if feed else DatasetInput(task, epochs, say)
        )
        self.spec = datasets.build_model(
            task, self.input.features, self.input.labels, datasets.Modes.TRAIN
        )
        self.recorded = recorded = steps_in(self.spec.train_op)
        train_op = counting_once(self.spec.train_op, recorded[0])
        step, scaler = recorded[0].step, recorded[0].scaler
        traffic = [(*each.traffic, each.row_bytes) for each in recorded]
        sent, *others = (functools.reduce(tf.add, counts) for counts in zip(*traffic))
        self.unsaved_draws: List[tf.Operation] = []
        self.fetches = {
            "train": self._with_keyed_draws(train_op, task.params["seed"]),
            "loss": step.loss,
            "applied": step.applied,
            "traffic": (sent, *others),
            "input": self.input.fetches,
        }
        self.skipped = scaler.skipped_steps if scaler else tf.constant(0)
        if not any(each.op.name == "loss" for each in tf.get_collection(tf.GraphKeys.SUMMARIES)):
            tf.summary.scalar("loss", step.loss)
        tf.summary.scalar("gradient_bytes_sent", sent)
        if scaler:
            tf.summary.scalar("loss_scale", scaler.loss_scale)
        self.summaries = tf.summary.merge_all()
        may_block = feed is None or per_graph(Replicas).is_asynchronous
        self.config, self.options = _step_config(may_block)
        self.layers = LayerProbe(recorded, task.params)
        self.weights = sorted(tf.trainable_variables(), key=lambda variable: variable.name)

    def _with_keyed_draws(self, train_op: tf.Operation, seed: int) -> tf.Operation:
        """Makes dropout and the like follow the count of batches, which a checkpoint holds."""
        ops = upstream([op_of(train_op)])
        draws = sorted(filter(is_draw, ops), key=lambda op: op.name)
        if not draws:
            return train_op
        batches = BatchCount(seed)
        self.unsaved_draws = [op for op in draws if not follow_key(op, batches.key)]
        return batches.advance_after(train_op)


def _step_config(may_block: bool) -> Tuple[tf.ConfigProto, tf.RunOptions]:
    """`session_config`, and the options of its training steps.

    On one core, two threads of a step evict each other's data from the caches, which costs it a
    tenth. So it gets a thread to itself, unless its ops `may_block` it, as a generator's can.
    """
    config, options = session_config(), tf.RunOptions()
    is_chosen = "TF_NUM_INTEROP_THREADS" in without_defaults(os.environ)
    if threads_per_rank() == 1 and gpu_for_rank() is None and not (may_block or is_chosen):
        for threads in (2, 1):
            config.session_inter_op_thread_pool.add(num_threads=threads)
        options.inter_op_thread_pool = 1
    return config, options


def train(
    task: Task, data: Optional[TaskData], feed: Optional[Feed], plan: Plan
) -> TrainingSummary:
    """Trains to the end, or until SIGTERM or a pause. `data` and `feed` go with `open_data`."""
    with tf.Graph().as_default():
        graph = TrainingGraph(task, feed, plan.epochs, plan.say)
        _warn_of_idle_statistics(graph.fetches["train"])
        return _Loop(task, data, graph, plan).run()


def _warn_of_idle_statistics(train_op: tf.Operation) -> None:
    for name in never_updated(train_op)[:1] if Group().rank == 0 else ():
        warnings.warn(
            f"Training never updates {name}, so evaluation and export use its first value. Keras "
            "layers keep their updates to themselves: before minimize, add each of "
            "layer.get_updates_for(inputs) to the collection tf.GraphKeys.UPDATE_OPS.",
            GradwireWarning,
            stacklevel=2,
        )


class _RankSummary(NamedTuple):
    """One rank's."""

    weights_sha256: str
    wait_share: Optional[float]
    ending: int
    read: int
    skipped: int
    bad_records: List[int]


class _Loop:
    """Ranks that step together decide from values that all of them share.

    Only where one may leave by itself, since its input ends or a hook says so, do they vote.
    """

    def __init__(
        self, task: Task, data: Optional[TaskData], graph: TrainingGraph, plan: Plan
    ) -> None:
        self._task, self._data = task, data
        self._graph, self._plan, self._input = graph, plan, graph.input
        self._hooks = ModelHooks(graph.spec, plan.directory)
        may_stop_alone = self._hooks.has_any or isinstance(graph.input, DatasetInput)
        self._steps, self._goal = int(task.params["steps"]), Goal.of(task.METRICS)
        self._group = Group()
        self._vote = per_graph(StopVote) if may_stop_alone and self._group.size > 1 else None
        is_asynchronous = per_graph(Replicas).is_asynchronous
        pacing = AsynchronousPacing(plan.checkpoint_every) if is_asynchronous else None
        self._first_weights = FirstWeights(task, data, graph.recorded, plan.say)
        self._checkpointer = Checkpointer(
            plan.directory, KEPT_CHECKPOINTS, graph.input, self._hooks.saver
        )
        self._pacing = pacing or LockstepPacing(plan.checkpoint_every, self._checkpointer.channel)
        self._waited = self._timed = 0.0
        self._seconds = array.array("f")
        is_every_step = task.params.get("sync", "sgd") == "sgd"
        exchange_every = 1 if is_every_step else task.params.get("sync_every", 1)
        self._profile = StepProfile(tf.get_default_graph(), exchange_every)
        self._recent: List[Point] = []
        self._writer: Optional[EventFile] = None
        self._ending: Optional[Ending] = None
        self._feeds: datasets.Feeds = {}
        self._is_told_to_stop = False

    def run(self) -> TrainingSummary:
        scaffold = RestoringScaffold(self._graph.spec.scaffold, self._restore)
        for listener in self._hooks.listeners:
            listener.begin()
        with tf.train.SingularMonitoredSession(
            self._hooks.hooks, scaffold, config=self._graph.config
        ) as self._monitored:
            try:
                self._start()
                return self._train()
            except tf.errors.OutOfRangeError as error:  # The session would swallow it.
                raise TrainingError(f"An input ended outside of a step: {error.message}") from error

    def _restore(self, session: tf.Session) -> None:
        self._session, init_fn = session, self._graph.spec.scaffold.init_fn
        self._is_saved = self._checkpointer.restore(
            session,
            lambda: init_fn and init_fn(session),
            lambda: self._first_weights.load(session, self._plan.init_from),
        )

    def _start(self) -> None:
        """After the hooks have seen the session."""
        if self._hooks.has_any:
            self._checkpointer.realign(self._session)
        if not self._is_saved:
            has_weights = self._plan.init_from is not None
            self._task.start(self._session, self._data, has_weights=has_weights)
        per_graph(Replicas).announce(self._session)

    def _train(self) -> TrainingSummary:
        self._step = first_step = int(self._session.run(self._graph.step))
        self._history = History(self._plan.directory, self._step)
        self._input.start(self._session)
        self._pacing.start(self._session, self._step, self._is_saved, self._save)
        if self._vote:
            self._vote.start(self._session)
        if self._is_saved:
            self._warn_of_unsaved_draws()
            self._evaluate_saved(self._step)  # The last run may have ended before it could.
        self._take_steps(self._plan.pause_after(first_step))
        if self._vote:
            self._vote.finish(self._session)
        saved_step = self._pacing.finish(self._step)
        for listener in self._hooks.listeners:
            listener.end(self._session, saved_step)
        if self._writer:
            self._writer.close()
        trained = self._conclude(first_step, saved_step)
        is_long = trained.steps - first_step >= FEWEST_STEPS
        if self._group.rank == 0 and is_long and trained.ending is Ending.FINISHED:
            return trained._replace(layers=self._graph.layers.measure(self._session, self._feeds))
        return trained

    def _take_steps(self, pause_at: Optional[int]) -> None:
        last_step = self._last_step()
        steps_per_point = max(1, (last_step or 0) // _POINTS_PER_JOB)
        while self._ending is None and not self._is_past(last_step) and self._step != pause_at:
            if self._group.rank == 0 and self._step + 1 == last_step:
                self._graph.layers.before_last_step(self._session)
            point = self._take_step()
            if point is None:
                last_step = self._last_step()
                continue
            self._recent.append(point)
            self._plan.on_step(point, last_step)
            if self._step % steps_per_point == 0:
                self._record()
            if self._pacing.after_step(self._step):
                break

    def _last_step(self) -> Optional[int]:
        """Under `--epochs` it comes nearer with each skipped step, which uses up a batch."""
        if self._plan.epochs is None:
            return self._steps
        left = self._input.steps_left()
        return None if left is None else self._step + left

    def _is_past(self, last_step: Optional[int]) -> bool:
        return last_step is not None and self._step >= last_step

    def _take_step(self) -> Optional[Point]:
        """Returns None for a step that was not applied."""
        started, graph = time.perf_counter(), self._graph
        fetches: Dict[str, Any] = dict(graph.fetches)
        # On all ranks, since TensorFlow rewrites, and so rounds, an update by what is fetched.
        if self._step % _SUMMARY_STEPS == 0:
            fetches["summaries"] = graph.summaries
        if self._monitored.should_stop() or self._is_told_to_stop:
            self._input.leave()
            self._ending = Ending.HOOK_STOPPED
            return None
        feeds = self._input.next_feeds()
        if feeds is None:
            self._ending, self._input.has_ended = Ending.INPUT_ENDED, True
            return None
        self._feeds = feeds
        arguments = self._profile.run_arguments(len(self._seconds), graph.options)
        try:
            values = self._monitored.run(fetches, feeds, **arguments)
        except tf.errors.OutOfRangeError:  # On this rank, or by the vote of another.
            self._ending, self._input.has_ended = Ending.INPUT_ENDED, True
            return None
        except tf.errors.InvalidArgumentError as error:
            message = divergence_in(error)
            if message is None:
                raise
            raise TrainingError(message) from None
        seconds = time.perf_counter() - started
        taken = self._input.took(values["input"])
        if len(self._seconds) >= _UNTYPICAL_STEPS:  # The first wait for the queues to start.
            self._waited, self._timed = self._waited + taken.waited_seconds, self._timed + seconds
        if not values["applied"]:
            return None
        if "summaries" in values and self._group.rank == 0:
            self._summary_writer().add_summary(values["summaries"], self._step)
        self._step += 1
        self._profile.add(len(self._seconds), arguments, seconds)
        self._seconds.append(seconds)
        rate = max(1, taken.examples) * self._group.size / seconds
        sent, dense, received, rows = map(float, values["traffic"])
        loss = float(values["loss"])
        return Point(self._step, 1, loss, seconds, rate, sent, dense, received, seconds, rows)

    def _conclude(self, first_step: int, saved_step: int) -> TrainingSummary:
        digest = hashlib.sha256()
        for value in self._session.run(self._graph.weights):
            digest.update(value.tobytes())
        ending = Ending.FINISHED if self._is_past(self._last_step()) else self._ending
        counts: Counts = self._input.counts
        mine = _RankSummary(
            digest.hexdigest(),
            self._waited / self._timed if self._timed else None,
            (ending or Ending.INTERRUPTED).value,
            counts.read,
            counts.skipped,
            sorted(counts.bad_records),
        )
        allgather = functools.partial(self._checkpointer.channel.allgather, self._session)
        ranks = [_RankSummary(*one) for one in allgather(mine)]
        shares = [one.wait_share for one in ranks if one.wait_share is not None]
        return TrainingSummary(
            first_step,
            saved_step,
            Ending(max(one.ending for one in ranks)),
            int(self._session.run(self._graph.skipped)),
            counts.dropped,
            statistics.median(self._seconds) if self._seconds else None,
            [one.weights_sha256 for one in ranks],
            max(shares) if len(shares) == len(ranks) else None,
            len({record for one in ranks for record in one.bad_records}),
            sum(one.skipped for one in ranks),
            sum(one.read for one in ranks),
            self._profile.conclude(allgather, self._plan.trace_file),
        )

    def _summary_writer(self) -> EventFile:
        if self._writer is None:
            self._writer = EventFile(self._plan.directory)
            graph = self._session.graph.as_graph_def(add_shapes=True)
            self._writer.add(0, graph_def=graph.SerializeToString())
            # Tells TensorBoard to drop the steps that a killed run took after its checkpoint.
            self._writer.add(self._step, session_log=tf.SessionLog(status=tf.SessionLog.START))
        return self._writer

    def _record(self) -> None:
        if self._recent:
            self._history.add(merge(self._recent))
            self._recent = []

    def _save(self, step: int) -> None:
        self._input.before_save(self._session, self._is_last())
        self._record()
        self._save_curves()
        best = self._history.best(self._goal)
        for listener in self._hooks.listeners:
            listener.before_save(self._session, step)
        self._checkpointer.save(self._session, step, spared=best.step if best else None)
        for listener in self._hooks.listeners:
            self._is_told_to_stop |= bool(listener.after_save(self._session, step))
        self._evaluate_saved(step)

    def _is_last(self) -> bool:
        return self._ending is not None or self._is_past(self._last_step())

    def _evaluate_saved(self, step: int) -> None:
        if self._plan.evaluate is None:
            return
        last_step = self._last_step()
        # Not the extra checkpoint of a stop, which a job that never stopped would not have.
        latest = max((each.step for each in self._history.evaluations), default=0)
        is_due = step // self._plan.checkpoint_every > latest // self._plan.checkpoint_every
        is_early = self._ending is None and (last_step is None or step < last_step)
        with datasets.keeping_random_state():
            metrics = self._plan.evaluate(step, is_due and is_early)
        if metrics is not None:
            self._history.add_evaluation(step, metrics)
            self._save_curves()
        if self._plan.patience is not None:
            # Only rank 0 is sure to see the history of earlier runs.
            mine = self._history.evaluations_since_best(self._goal)
            if self._checkpointer.channel.allgather(self._session, mine)[0] >= self._plan.patience:
                self._ending = Ending.OUT_OF_PATIENCE

    def _save_curves(self) -> None:
        if self._group.rank == 0:
            # Training does not need it, and on a full disk the checkpoint says what is wrong.
            with contextlib.suppress(OSError):
                self._history.save()

    def _warn_of_unsaved_draws(self) -> None:
        for op in self._graph.unsaved_draws[:1] if self._step else ():
            warnings.warn(
                f"No checkpoint holds the state of the random op {op.name!r}, so the resumed job "
                "draws other numbers than one that never stopped.",
                GradwireWarning,
                stacklevel=2,
            )
