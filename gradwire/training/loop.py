"""Trains a task on all ranks, from the start or from its newest checkpoint.

The loop calls the model function itself and not through `tf.estimator.Estimator`, whose NaN check,
early return and checkpoints each see one rank only.
"""

import array
import copy
import hashlib
import statistics
import time
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.cc_ops.kernel_choice import Kernels, using
from gradwire.checkpoints.checkpointer import Checkpointer
from gradwire.checkpoints.stopper import Intervals, stopper_for
from gradwire.checkpoints.writing import Purpose
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import TrainingError, warn
from gradwire.graphs import run_bare
from gradwire.optimizers.rules.mean_saving import distance_between
from gradwire.pipelines.datasets.random_state import keeping_random_state
from gradwire.pipelines.io.events import EventFile
from gradwire.pipelines.transport.feed import Feed
from gradwire.training.first_weights import FirstWeights
from gradwire.training.graph import TrainingGraph
from gradwire.training.history import Goal, History, Point, merge
from gradwire.training.hooks import Ending, LoopHook
from gradwire.training.layers import FEWEST_STEPS, Layer, LayerProbe
from gradwire.training.minimization import divergence_in
from gradwire.training.model_hooks import ModelHooks, RestoringScaffold, has_hooks
from gradwire.training.step_profile import StepProfile
from gradwire.training.task import Task, TaskData
from gradwire.training.training_input import Counts

_POINTS_PER_JOB = 200
_SUMMARY_STEPS = 100
_UNTYPICAL_STEPS = 2
_SAMPLED_WEIGHTS = 1 << 14


class Context(NamedTuple):
    """Where a loop runs. Its rule comes with the step that `model_fn` builds."""

    group: Group
    """The ranks that train this model."""
    kernels: Optional[Kernels] = None
    """None leaves those that the process has chosen."""


class TrainingPlan(NamedTuple):
    """The number of steps is in the task's params."""

    directory: Path
    epochs: Optional[int] = None
    checkpoint_every: int = 200
    init_from: Optional[Path] = None
    """Gives the first weights of a job that has no checkpoint yet."""
    trace_file: Optional[Path] = None
    scores_checkpoints: bool = False
    checkpoint_seconds: Optional[float] = None
    """As in `Intervals`."""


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
    """The share of the steps' time that went to waiting for input, on the worst rank."""
    skipped_records: int
    """The bad records that this run met. Each counts once, however many examples it has cost."""
    skipped_examples: int
    read_examples: int
    """The examples that this run's ranks have read, with the skipped ones."""
    step_breakdown: Dict[str, float]
    """Seconds by phase. Empty after too few steps."""
    layers: Sequence[Layer] = ()
    """On rank 0 alone."""
    own_grace: Optional[str] = None
    """Describes the `grace=` of the model's code, if that was used."""
    models_apart: Optional[float] = None
    """Where the ranks' weights differ: their distance from their mean, over its norm."""


def train(
    task: Task,
    data: Optional[TaskData],
    feed: Feed,
    context: Context,
    plan: TrainingPlan,
    hooks: Sequence[LoopHook] = (),
) -> TrainingSummary:
    """Trains to the end, or until SIGTERM or a hook, in the default graph."""
    with using(context.kernels):
        return _Loop(task, data, feed, context.group, plan, hooks).run()


class _RankSummary(NamedTuple):
    """What one rank adds to the `TrainingSummary`."""

    weights_sha256: str
    wait_share: Optional[float]
    ending: int
    counts: Counts
    skipped_steps: int
    sample: Optional[np.ndarray]
    """Of its weights, where they may differ from the others'."""


def _sample_of(weights: Sequence[np.ndarray]) -> np.ndarray:
    """The same elements on every rank, and few enough for any link."""
    flat = np.concatenate([np.ravel(each).astype(np.float32) for each in weights])
    if flat.size <= _SAMPLED_WEIGHTS:
        return flat
    return np.asarray(flat[np.random.RandomState(0).randint(flat.size, size=_SAMPLED_WEIGHTS)])


class _Loop:
    """Built in the default graph."""

    def __init__(
        self,
        task: Task,
        data: Optional[TaskData],
        feed: Feed,
        group: Group,
        plan: TrainingPlan,
        hooks: Sequence[LoopHook],
    ) -> None:
        self._task, self._data, self._group = task, data, group
        self._plan, self._hooks = plan, hooks
        self._graph = graph = TrainingGraph(task, feed, group)
        graph.warn_of_idle_statistics()
        self._own_grace = self._announce_grace()
        self._input = graph.input
        self._layers = LayerProbe(graph.minimizations, task.params)
        self._model_hooks = ModelHooks(graph.spec, plan.directory, is_first=group.rank == 0)
        self._first_weights = FirstWeights(task, data, graph.minimizations, self._say)
        self._checkpointer = Checkpointer(
            plan.directory,
            graph.state,
            group,
            inputs=graph.input,
            saver=self._model_hooks.saver,
            listeners=self._model_hooks.listeners,
            is_watched=has_hooks(graph.spec),
        )
        intervals = Intervals(plan.checkpoint_every, plan.checkpoint_seconds)
        self._stopper = stopper_for(self._checkpointer, intervals, graph.vote)
        self._profile = StepProfile(tf.get_default_graph(), graph.leading.rule.every)
        self._waited = self._timed = 0.0
        self._seconds = array.array("f")
        self._recent: List[Point] = []
        self._writer: Optional[EventFile] = None
        self._ending: Optional[Ending] = None

    def run(self) -> TrainingSummary:
        scaffold = RestoringScaffold(self._graph.spec, self._restore)
        with tf.train.SingularMonitoredSession(
            self._model_hooks.hooks, scaffold, config=self._graph.config
        ) as self._monitored:
            try:
                self._start()
                return self._train()
            except tf.errors.OutOfRangeError as error:  # The session would swallow it.
                raise TrainingError(f"An input ended outside of a step: {error.message}") from error
            finally:
                self._checkpointer.release()

    def _restore(self, session: tf.Session) -> None:
        self._session, init_fn = session, self._graph.spec.scaffold.init_fn
        self._is_saved = self._checkpointer.restore(
            session,
            lambda: init_fn and init_fn(session),
            lambda: self._first_weights.load(session, self._plan.init_from),
        )

    def _start(self) -> None:
        """After the model's hooks have seen the session."""
        if has_hooks(self._graph.spec):
            self._checkpointer.realign(self._session)
        if not self._is_saved:
            has_weights = self._plan.init_from is not None
            self._task.start(self._session, self._data, has_weights=has_weights)
        self._graph.state.announce_restore(self._session)
        self._step = int(run_bare(self._session, self._graph.global_step))
        self._history = History(self._plan.directory, self._step)
        self._input.start(self._session, self._say)
        self._run_plain_step = compat.prepared_run(
            self._session, self._graph.fetches, self._graph.options
        )
        self._last_step = self._find_last_step()
        self._stopper.start(self._session, self._step, self._is_saved, self._save)
        if self._checkpointer.restored:
            for hook in self._hooks:
                hook.after_restore(self._checkpointer.restored)
        if self._is_saved:
            self._warn_of_unsaved_draws()
        if self._is_saved and self._checkpointer.serves >= Purpose.USING:
            self._after_save(self._step)  # The last run may have ended before it could score it.

    def _train(self) -> TrainingSummary:
        first_step = self._step
        steps_per_point = max(1, (self._last_step or 0) // _POINTS_PER_JOB)
        while self._goes_on():
            outcome = self._take_step()
            self._last_step = self._find_last_step()
            if outcome is None:
                continue
            point, has_heard_notice = outcome
            self._recent.append(point)
            for hook in self._hooks:
                hook.after_step(point, self._last_step)
            if self._step % steps_per_point == 0:
                self._record()
            if self._stopper.after_step(self._step, has_heard_notice):
                is_told = self._checkpointer.is_told_to_stop
                self._ending = Ending.HOOK_STOPPED if is_told else Ending.INTERRUPTED
        saved_step = self._stopper.finish(self._step, self._ending is Ending.INTERRUPTED)
        if self._writer:
            self._writer.close()
        return self._summarize(first_step, saved_step)

    def _goes_on(self) -> bool:
        for hook in self._hooks:
            self._ending = self._ending or hook.ending_at(self._step)
        return self._ending is None and not self._is_finished_at(self._step)

    def _find_last_step(self) -> Optional[int]:
        """Under `--epochs` it comes nearer with each skipped step, which uses up a batch."""
        if self._plan.epochs is None:
            return int(self._task.params["steps"])
        left = self._input.batches_left(self._plan.epochs)
        return None if left is None else self._step + left // self._graph.batches

    def _is_finished_at(self, step: int) -> bool:
        return self._last_step is not None and step >= self._last_step

    def _is_last(self, step: int) -> bool:
        """Whether no later run will go on from this step."""
        return self._ending not in (None, Ending.INTERRUPTED) or self._is_finished_at(step)

    def _take_step(self) -> Optional[Tuple[Point, bool]]:
        """The step's figures, and whether it has heard a notice to stop. None unless applied."""
        if self._group.rank == 0 and self._is_finished_at(self._step + 1):
            self._layers.before_last_step(self._session)
        started = time.perf_counter()
        arguments = self._profile.run_arguments(len(self._seconds), self._graph.options)
        runs = self._run_step(arguments)
        if runs is None:
            return None
        seconds, values = time.perf_counter() - started, runs[-1]
        batches = [self._input.took(each["input"]) for each in runs]
        if len(self._seconds) >= _UNTYPICAL_STEPS:  # The first wait for the queues to start.
            self._waited += sum(batch.waited_seconds for batch in batches)
            self._timed += seconds
        if not values["is_counted"]:
            return None
        if "summaries" in values and self._group.rank == 0:
            self._summary_writer().add_summary(values["summaries"], self._step)
        self._step += 1
        self._profile.add(len(self._seconds), arguments, seconds)
        self._seconds.append(seconds)
        sent, dense, received, rows = map(float, values["traffic"])
        examples = sum(batch.examples for batch in batches)
        point = Point(
            step=self._step,
            steps=1,
            loss=float(values["loss"]),
            step_seconds=seconds,
            examples_per_second=max(1, examples) * self._group.size / seconds,
            sent=sent,
            dense=dense,
            received=received,
            seconds=seconds,
            rows=rows,
        )
        return point, bool(values["has_heard_notice"])

    def _run_step(self, arguments: Dict[str, Any]) -> Optional[List[Dict[str, Any]]]:
        """What each of its batches has fetched. None if the loop ends in place of the step."""
        graph, runs = self._graph, []
        # On all ranks, since TensorFlow rewrites, and so rounds, an update by what is fetched.
        summaries = {} if self._step % _SUMMARY_STEPS else {"summaries": graph.summaries}

        def run_early() -> Any:
            return self._model_hooks.run_without_fetching(
                self._session, graph.early_fetches, graph.early_feeds, options=graph.options
            )

        def run_last() -> Any:
            if not (summaries or arguments or self._model_hooks.hooks):
                return self._run_plain_step()
            own = {"options": copy.copy(graph.options)}  # The hooks' options are merged into it.
            return self._monitored.run({**graph.fetches, **summaries}, **(arguments or own))

        for run in [*[run_early] * (graph.batches - 1), run_last]:
            values = self._run_batch(run)
            if values is None:
                return None
            runs.append(values)
        return runs

    def _run_batch(self, run: Callable[[], Any]) -> Optional[Dict[str, Any]]:
        if self._monitored.should_stop():
            self._ending = Ending.HOOK_STOPPED
            return None
        try:
            return dict(run())
        except tf.errors.OutOfRangeError:  # On this rank, or by the vote of another.
            self._ending = Ending.INPUT_ENDED
            return None
        except tf.errors.InvalidArgumentError as error:
            message = divergence_in(error)
            if message is None:
                raise
            raise TrainingError(message) from None

    def _summarize(self, first_step: int, saved_step: int) -> TrainingSummary:
        digest, weights = hashlib.sha256(), run_bare(self._session, self._graph.weights)
        for value in weights:
            digest.update(value.tobytes())
        ending = Ending.FINISHED if self._is_finished_at(self._step) else self._ending
        mine = _RankSummary(
            weights_sha256=digest.hexdigest(),
            wait_share=self._waited / self._timed if self._timed else None,
            ending=(ending or Ending.INTERRUPTED).value,
            counts=self._input.counts,
            skipped_steps=int(run_bare(self._session, self._graph.skipped_steps)),
            sample=_sample_of(weights) if self._graph.state.may_differ else None,
        )
        ranks = allgather_value(self._group, mine)
        shares = [one.wait_share for one in ranks if one.wait_share is not None]
        samples = [one.sample for one in ranks if one.sample is not None]
        ending = Ending(max(one.ending for one in ranks))
        breakdown = self._profile.conclude(self._group, self._plan.trace_file)
        is_long = ending is Ending.FINISHED and saved_step - first_step >= FEWEST_STEPS
        has_layers = is_long and self._group.rank == 0
        return TrainingSummary(
            first_step=first_step,
            steps=saved_step,
            ending=ending,
            skipped_steps=max(one.skipped_steps for one in ranks),
            dropped_examples=mine.counts.dropped,
            step_seconds=statistics.median(self._seconds) if self._seconds else None,
            weights_sha256=[one.weights_sha256 for one in ranks],
            input_wait_share=max(shares) if len(shares) == len(ranks) else None,
            skipped_records=len({record for one in ranks for record in one.counts.bad_records}),
            skipped_examples=sum(one.counts.skipped for one in ranks),
            read_examples=sum(one.counts.read for one in ranks),
            step_breakdown=breakdown,
            layers=self._layers.measure(self._session) if has_layers else (),
            own_grace=self._own_grace,
            models_apart=distance_between(samples) if len(samples) > 1 else None,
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

    def _save(self, step: int, purpose: Purpose, has_ended: bool) -> None:
        is_used = self._plan.scores_checkpoints or self._is_finished_at(step)
        if is_used and purpose is Purpose.RESUMING and not has_ended:
            purpose = Purpose.USING
        self._input.before_save(self._session, self._is_last(self._step))
        self._record()
        if self._group.rank == 0:
            self._history.save()
        best = self._history.best(Goal.of(self._task.METRICS))
        self._checkpointer.save(self._session, step, purpose, has_ended, best and best.step)
        if self._checkpointer.serves >= Purpose.USING:
            self._after_save(step)

    def _after_save(self, step: int) -> None:
        with keeping_random_state():
            for hook in self._hooks:
                hook.after_save(step, self._history, self._is_last(step))

    def _announce_grace(self) -> Optional[str]:
        """Describes the `grace=` in the model's own code, if that is what the job uses."""
        graces = [each.descent.own_grace for each in self._graph.minimizations]
        owns = [grace.describe() for grace in graces if grace is not None]
        described = " / ".join(dict.fromkeys(owns))
        if owns and self._task.prefers_own_grace:
            self._say(f"Compression: the model's own {described}. --compressor replaces it.")
            return described
        if owns:
            self._say(f"--compressor replaces the model's own {described}.")
        elif self._task.prefers_own_grace:
            self._say("Compression: none. The model has no grace=, and no --compressor was given.")
        return None

    def _say(self, text: str) -> None:
        for hook in self._hooks:
            hook.on_message(text)

    def _warn_of_unsaved_draws(self) -> None:
        if self._step and self._graph.unsaved_draws:
            warn(
                "No checkpoint holds the state of the random op "
                f"{self._graph.unsaved_draws[0].name!r}, so the resumed job draws other numbers "
                "than one that never stopped."
            )
