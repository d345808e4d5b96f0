"""Evaluates a model directory on the compute ranks, and has the first publish the results."""

import functools
from pathlib import Path
from typing import Dict, List, Optional, Sequence

from gradwire.cli import job_folder, results
from gradwire.cli.console import Console
from gradwire.cli.opening import Job, Model
from gradwire.collectives.group import Group
from gradwire.estimators import inference
from gradwire.estimators.task import Task, TaskData
from gradwire.gathering import allgather_object
from gradwire.runtime import leaving


def publish(
    job: Job,
    trainings: Optional[Sequence[results.Result]],
    data: TaskData,
    out: Path,
    notes: List[str],
    console: Console,
) -> None:
    """`trainings` has each member's figures. None takes those that were saved."""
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
        training = results.of_ensemble(job, trainings, members, out)
    results.publish(training, evaluated, job, data, out, notes, console)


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
