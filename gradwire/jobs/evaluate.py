"""Evaluates a model directory on the compute ranks, and has the first publish the results."""

import contextlib
import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Any, List, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.gathering.values import allgather_object
from gradwire.jobs import directory, results, stored
from gradwire.jobs.console import Console
from gradwire.jobs.data import Data, open_data
from gradwire.jobs.job import Job, Member
from gradwire.jobs.request import UseRequest
from gradwire.jobs.results import EvaluationResult
from gradwire.jobs.spec import JobSpec, differences, is_same_data
from gradwire.ownership import require_own
from gradwire.pipelines.io.bad_records import require_most_readable
from gradwire.pipelines.io.events import EventFile
from gradwire.runtime import leaving
from gradwire.training.history import EVENTS_FOLDER, Goal, History
from gradwire.training.hooks import Ending, LoopHook
from gradwire.training.task import Evaluation, Metrics
from gradwire.training.trained import Model, ModelOptions


def evaluate(request: UseRequest, console: Console) -> None:
    job = Job.trained(request)
    data = open_data(job.spec, console)
    console.say(f"Evaluating {job.directory} on {Group().size} rank(s)")
    wanted = dataclasses.replace(job.spec, data_fingerprint=data.fingerprint)
    saved = JobSpec.load(job.directory, request.job)
    changes = differences(saved, wanted, for_scores=True)
    earlier = job.members[0].weights
    notes = [f"it was trained with {', '.join(changes)}"] if changes else []
    notes += [f"{earlier.name} is not its last checkpoint"] if earlier else []
    out = _destination(job, data, request.out, changes)
    stored.require_replaceable_result(out)
    require_own(out, [stored.REPORT])
    if notes:
        notes = [f"This is not the job's own result: {', and '.join(notes)}."]
        console.say(notes[0])
    is_same = is_same_data(job.spec.data_fingerprint, data.fingerprint)
    own = (lambda: data.examples) if is_same else functools.partial(job.open_own_data, request.job)
    of_command = {"options": request.options(), "open_own_data": own}
    publish(job, None, data, out, notes, console, is_own=not notes, **of_command)


def publish(
    job: Job,
    trainings: Optional[Sequence[stored.Result]],
    data: Data,
    out: Path,
    notes: List[str],
    console: Console,
    is_own: bool = True,
    **of_command: Any,
) -> None:
    """`trainings` has each member's figures. None takes those that were saved.

    `is_own` says that the data, the settings and the step are those that training ended with.
    `of_command` goes into the models' `ModelOptions`.
    """
    progress = functools.partial(console.on_progress, "evaluating")
    skips, is_new = job.spec.on_bad_record == "skip", trainings is not None
    use = ModelOptions(lambda: data.examples, skips, not is_new, progress, out, **of_command)
    with job.model(use) as model:
        evaluated = _score(model)
        members = list(map(_score, model.members)) if job.is_ensemble else []
    console.list_skipped(evaluated.skipped)
    if Group.of_compute_ranks().rank > 0:
        return
    if is_new:
        _write_events(job.directory, evaluated.step, evaluated.metrics)
    saved = [
        results.of_earlier_training(member.directory, scores.step)
        for member, scores in zip(job.members, members or [evaluated])
    ]
    figures = trainings or saved
    training = results.of_ensemble(job, figures, members) if job.is_ensemble else figures[0]
    outcome = results.MemberResult(training, evaluated, is_own, is_new)
    results.publish(outcome, job, data, out, notes, console)
    model.task.on_evaluation(evaluated.step, dict(evaluated.metrics))


class ScoringHook(LoopHook):
    """Scores the checkpoints of a job that is training, and ends it when `--patience` runs out."""

    def __init__(self, member: Member, data: Data, console: Console) -> None:
        self._member, self._data, self._console = member, data, console
        self._is_out_of_patience = False

    def after_save(self, step: int, history: History, is_last: bool) -> None:
        spec = self._member.spec
        # Not the extra checkpoint of a stop, which a job that never stopped would not have.
        latest = max((each.step for each in history.evaluations), default=0)
        is_due = step // spec.checkpoint_every > latest // spec.checkpoint_every
        # The last one is scored once training has ended, and after SIGTERM there is no time.
        if all(allgather_object(is_due and not is_last and not leaving.is_asked_to_stop())):
            history.add_evaluation(step, self._leading_metrics(step))
            if Group.of_compute_ranks().rank == 0:
                history.save()
        if spec.patience is not None:
            # Only rank 0 is sure to see the history of earlier runs.
            mine = history.evaluations_since_best(Goal.of(spec.task_class.METRICS))
            self._is_out_of_patience |= allgather_object(mine)[0] >= spec.patience

    def ending_at(self, step: int) -> Optional[Ending]:
        return Ending.OUT_OF_PATIENCE if self._is_out_of_patience else None

    def _leading_metrics(self, step: int) -> Metrics:
        member = self._member
        use = ModelOptions(lambda: self._data.examples, member.spec.on_bad_record == "skip")
        with directory.with_weights(member.directory, step) as readable:
            saved = member._replace(weights=readable)
            with saved.model(use) as model:
                metrics = _score(model).metrics
        if Group.of_compute_ranks().rank == 0:
            _write_events(member.directory, step, metrics)
            model.task.on_evaluation(step, dict(metrics))
        leading = results.leading(member.spec, metrics)
        scores = [f"{name} {results.format_metric(value)}" for name, value in leading.items()]
        self._console.say("  ".join([f"step {step}", *scores]))
        return leading


def _score(model: Model) -> EvaluationResult:
    model.skipped, model.attempted = [], 0
    evaluation = model.task.evaluate(model)
    if not isinstance(evaluation, Evaluation):
        raise UsageError(f"evaluate must return an Evaluation; got {evaluation!r}.")
    skipped = model.skipped
    require_most_readable(len(skipped), model.attempted, "held-out records", *skipped[:1])
    # NumPy's numbers are not JSON's.
    metrics = {
        name: value.item() if hasattr(value, "item") else value  # type: ignore[union-attr]
        for name, value in evaluation.metrics.items()
    }
    return EvaluationResult(model.step, metrics, evaluation, skipped)


def _write_events(model_dir: Path, step: int, metrics: Metrics) -> None:
    """In a folder of their own, which TensorBoard draws beside the training's."""
    values = [
        tf.Summary.Value(tag=name, simple_value=value)
        for name, value in metrics.items()
        if value is not None
    ]
    with contextlib.closing(EventFile(model_dir / EVENTS_FOLDER)) as events:
        events.add(step, summary=tf.Summary(value=values))


def _destination(job: Job, data: Data, out: Optional[str], changes: List[str]) -> Path:
    """Where the result goes. Any but the job's own gets a folder in evaluations/."""
    parts = []
    if changes:
        name = re.sub(r"[^\w.-]+", "_", Path(job.spec.data_path or "generated").name)[:40]
        digest = hashlib.sha256(repr([data.fingerprint, changes]).encode()).hexdigest()[:6]
        parts += [name, digest]
    if job.members[0].weights:
        parts += ["step", job.members[0].weights.name.rpartition("-")[2]]
    if out is None and parts:
        return job.directory / "evaluations" / "-".join(parts)
    folder = Path(out or job.directory)
    holds_a_job = any((folder / mark).exists() for mark in (stored.SETTINGS, stored.COMPARISON))
    if holds_a_job and (parts or not folder.samefile(job.directory)):
        raise UsageError(
            f"--out {folder} holds a job, whose own result this is not. Choose another folder, or "
            "leave --out out."
        )
    return folder
