"""Evaluates a model directory on the compute ranks, and has the first publish the results."""

import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Dict, List, Optional, Sequence, Tuple

from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.estimators.loop import inference
from gradwire.estimators.task import Task, TaskData
from gradwire.gathering import allgather_object
from gradwire.jobs import comparison as comparison_flags
from gradwire.jobs import directory as job_folder
from gradwire.jobs import results
from gradwire.jobs import spec as job_settings
from gradwire.jobs.console import Console
from gradwire.jobs.opening import Job, Model
from gradwire.runtime import leaving


def destination(job: Job, data: TaskData, out: Optional[str]) -> Tuple[Path, List[str]]:
    """The folder for a result of `evaluate`, and what sets that apart from the job's own."""
    wanted = dataclasses.replace(job.settings, data_fingerprint=data.fingerprint)
    changes = job_settings.differences(job_settings.load(job.directory), wanted)
    if out is None and changes:
        name = re.sub(r"[^\w.-]+", "_", Path(wanted.data_path or "generated").name)[:40]
        digest = hashlib.sha256(repr([data.fingerprint, changes]).encode()).hexdigest()[:6]
        return job.directory / "evaluations" / f"{name}-{digest}", changes
    folder = Path(out or job.directory)
    marks = (job_settings.FILE_NAME, comparison_flags.FILE_NAME)
    if any((folder / mark).exists() for mark in marks) and (
        changes or not folder.samefile(job.directory)
    ):
        raise UsageError(
            f"--out {folder} holds a job, whose own result this is not. Choose another folder, or "
            "leave --out out."
        )
    return folder, changes


def publish(
    job: Job,
    trainings: Optional[Sequence[results.Result]],
    data: TaskData,
    out: Path,
    notes: List[str],
    console: Console,
    is_own: bool = True,
) -> None:
    """`trainings` has each member's figures. None takes those that were saved.

    `is_own` says that the data and the settings are those of training.
    """
    is_thorough = trainings is None

    def evaluate(first: Model, *others: Model) -> inference.Evaluated:
        on_progress = functools.partial(console.on_progress, "evaluating")
        voters = [(one.settings.task(), one.directory) for one in others]
        return inference.evaluate(
            first.settings.task(), data, first.directory, on_progress, voters, is_thorough
        )

    evaluated = evaluate(*job.members)
    console.list_skipped(evaluated.skipped)
    members = [evaluate(member) for member in job.members] if job.is_ensemble else []
    if Group.of_compute_ranks().rank > 0:
        return
    trainings = trainings or [
        results.of_earlier_training(model.directory, scores.step)
        for model, scores in zip(job.members, members or [evaluated])
    ]
    training = trainings[0]
    if job.is_ensemble:
        training = results.of_ensemble(job, trainings, members)
    results.publish(training, evaluated, job, data, out, notes, console, is_own)


def during_training(
    task: Task, data: TaskData, model_dir: Path, console: Console, step: int, is_wanted: bool
) -> Optional[Dict[str, Optional[float]]]:
    """The leading metrics of a checkpoint. After SIGTERM there is no time for them."""
    if not all(allgather_object(is_wanted and not leaving.is_asked_to_stop())):
        return None
    with job_folder.with_weights(model_dir, step) as readable:
        metrics = inference.evaluate(task, data, readable, lambda done, total: None).metrics
    leading = {name: metrics[name] for name in task.headline if name in metrics}
    scores = [f"{name} {results.format_metric(value)}" for name, value in leading.items()]
    console.say("  ".join([f"step {step}", *scores]))
    return leading
