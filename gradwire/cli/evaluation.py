"""Evaluates a model directory on the compute ranks, and has the first publish the results."""

import functools
from pathlib import Path
from typing import List, Optional, Sequence

from gradwire.cli import results
from gradwire.cli.console import Console
from gradwire.cli.opening import Job, Model
from gradwire.collectives.group import Group
from gradwire.estimators import inference
from gradwire.estimators.task import TaskData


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
