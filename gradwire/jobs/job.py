"""A job in its model directory: its members, and the checkpoint that a command is to use."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Iterator, List, NamedTuple, Optional, Sequence, Union

from gradwire.checkpoints.store import Store
from gradwire.errors import UsageError
from gradwire.jobs import stored
from gradwire.jobs.data import open_data
from gradwire.jobs.ensemble import Ensemble
from gradwire.jobs.request import JobFlags, UseRequest
from gradwire.jobs.spec import JobSpec, differences, resolve
from gradwire.training.history import Goal, History
from gradwire.training.task import TaskData
from gradwire.training.trained import Model, ModelOptions


class Member(NamedTuple):
    spec: JobSpec
    directory: Path
    name: str = ""

    weights: Optional[Path] = None
    """A checkpoint, or a folder whose newest is meant. By default, `directory`."""

    is_as_trained: bool = True

    def model(
        self, use: ModelOptions, voters: Sequence[Model] = (), folder: Optional[Path] = None
    ) -> Model:
        task, source = self.spec.task(trains=False), self.weights or self.directory
        kernels = self.spec.chosen_kernels(trains=False)
        use = dataclasses.replace(use, is_as_trained=self.is_as_trained, kernels=kernels)
        return Model(task, source, use, voters, folder or self.directory)


class Job(NamedTuple):
    """A job has one member for each model of an ensemble, or else just one."""

    spec: JobSpec
    directory: Path
    members: List[Member]
    is_ensemble: bool

    @classmethod
    def of(cls, spec: JobSpec, directory: Path, ensemble: Optional[Ensemble] = None) -> "Job":
        if ensemble is None:
            return cls(spec, directory, [Member(spec, directory)], False)
        members = [
            Member(
                dataclasses.replace(ensemble.spec_of(number, spec), directory=folder),
                folder,
                ensemble.name_of(number, spec),
            )
            for number, folder in enumerate(ensemble.directories(directory))
        ]
        return cls(spec, directory, members, True)

    @classmethod
    def trained(cls, request: UseRequest) -> "Job":
        folder, flags = Path(request.model_dir), request.job
        saved = JobSpec.load(folder, flags)
        if flags.model not in (None, saved.model):
            raise UsageError(f"{folder} holds a {saved.model}, not a {flags.model}.")
        job = cls.of(resolve(flags, saved), folder, Ensemble.load(folder))
        unknown = sorted(set(request.options()) - set(job.spec.task_class.OPTIONS))
        if unknown:
            raise UsageError(f"--{unknown[0]} is not for {job.spec.title}.")
        if request.checkpoint == "best" and job.is_ensemble:
            raise UsageError(
                "An ensemble is scored at its end alone, so it has no best checkpoint."
            )
        is_same = not flags.set or not differences(saved, job.spec)
        members = [
            one._replace(weights=_chosen(one, request.checkpoint), is_as_trained=is_same)
            for one in job.members
        ]
        return job._replace(members=members)

    @contextlib.contextmanager
    def model(self, use: ModelOptions) -> Iterator[Model]:
        """Opens the trained model. An ensemble's predicts by the vote of its members."""
        with contextlib.ExitStack() as stack:
            plain = dataclasses.replace(use, options={})
            voting = self.members if self.is_ensemble else []
            voters = [stack.enter_context(one.model(plain)) for one in voting]
            yield stack.enter_context(self.members[0].model(use, voters, self.directory))

    def open_own_data(self, flags: JobFlags) -> Optional[TaskData]:
        """The data that it was trained on, whatever the command's `--data` is."""
        return open_data(resolve(JobFlags(), JobSpec.load(self.directory, flags))).examples

    def describe_compression(self) -> str:
        """Names each setting once, where the members of an ensemble have several."""
        return " / ".join(dict.fromkeys(one.spec.describe_compression() for one in self.members))


def scored_history(directory: Path, up_to_step: int = 2**63) -> History:
    """A job's history, with the closing evaluation that older folders keep only in result.json."""
    history, result = History(directory, up_to_step), stored.read_result(directory)
    latest = max((each.step for each in history.evaluations), default=-1)
    if "metrics" in result and latest < result.get("steps", -1) <= up_to_step:
        history.add_evaluation(result["steps"], result["metrics"])
    return history


def _chosen(member: Member, choice: Union[str, int]) -> Optional[Path]:
    """The checkpoint that `--checkpoint` names, or None if that is the last one."""
    store = Store(member.directory)
    steps = sorted(store.steps())
    if choice == "last" or not steps:
        return None
    step, flag = choice, f"--checkpoint {choice}"
    if choice == "best":
        goal = Goal.of(member.spec.task_class.METRICS)
        best = scored_history(member.directory, steps[-1]).best(goal)
        if best is None:
            raise UsageError(
                f"{flag}: no checkpoint in {member.directory} has a score for {goal.metric}. "
                "Train with --evaluations."
            )
        step, flag = best.step, f"{flag}, which is step {best.step}"
    if step not in steps:
        kept = ", ".join(map(str, steps))
        raise UsageError(f"{flag}: {member.directory} has only the checkpoints of steps {kept}.")
    return None if step == steps[-1] else Path(store.prefix(int(step)))
