"""Opens what a command works on: a model directory, and the data."""

import dataclasses
from pathlib import Path
from typing import List, NamedTuple, Optional, Tuple

from gradwire.cli.job_flags import names_something
from gradwire.errors import UsageError
from gradwire.estimators.task import TaskData
from gradwire.jobs import ensemble
from gradwire.jobs import spec as job_settings
from gradwire.jobs.console import Console
from gradwire.jobs.spec import Request, Settings


class Model(NamedTuple):
    settings: Settings
    directory: Path
    name: str = ""


class Job(NamedTuple):
    """A model directory. A single model is its only member."""

    settings: Settings
    directory: Path
    members: List[Model]
    is_ensemble: bool


def job_of(settings: Settings, directory: Path, plan: Optional[ensemble.Ensemble]) -> Job:
    if plan is None:
        return Job(settings, directory, [Model(settings, directory)], False)
    members = [
        Model(plan.settings_of(member, settings), folder, plan.name_of(member, settings))
        for member, folder in enumerate(plan.directories(directory))
    ]
    return Job(settings, directory, members, True)


def trained_job(request: Request) -> Job:
    model_dir = Path(request["model_dir"])
    saved = job_settings.load(model_dir)
    if request["model"] not in (None, saved.model):
        raise UsageError(f"{model_dir} holds a {saved.model}, not a {request['model']}.")
    return job_of(job_settings.resolve(request, saved), model_dir, ensemble.load(model_dir))


def open_data(settings: Settings, console: Console) -> TaskData:
    path = None if settings.data_path is None else Path(settings.data_path)
    if path is not None and not names_something(path):
        raise UsageError(f"The job's data was at {path}, which is gone. Name it with --data.")
    data = settings.task().open_data(path, settings.seed, settings.on_bad_record == "skip")
    console.say(f"Data: {data.description}")
    console.list_skipped(data.skipped)
    return data


def open_training_data(settings: Settings, console: Console) -> Tuple[Settings, TaskData]:
    """Also returns the settings, completed with what follows from the data."""
    data = open_data(settings, console)
    params = {**settings.params, **data.derived_params}
    return dataclasses.replace(settings, params=params, data_fingerprint=data.fingerprint), data
