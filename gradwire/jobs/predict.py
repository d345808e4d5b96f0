"""`predict`, `sample` and `export`: what a trained model makes."""

import dataclasses
import functools
from pathlib import Path

from gradwire.checkpoints.aliases import is_misread
from gradwire.errors import DataError
from gradwire.estimators import image_grid
from gradwire.jobs.console import Console
from gradwire.jobs.data import open_data
from gradwire.jobs.job import Job
from gradwire.jobs.request import SampleRequest, UseRequest
from gradwire.training import prediction_table
from gradwire.training.trained import ModelOptions


def predict(request: UseRequest, console: Console) -> None:
    job, given = Job.trained(request), request.job.data_path
    out = Path(request.out or job.directory / "predictions")
    use = _use(job, request, console, "predicting")
    with job.model(dataclasses.replace(use, out=out)) as model:
        written = model.task.predict(model, Path(given) if given else None, out)
    if model.skipped and not written:
        count, first = len(model.skipped), model.skipped[0]
        raise DataError(f"None of the {count:,} input(s) can be read. {first}")
    console.list_skipped(model.skipped)
    if request.user and model.is_first:
        console.say((out / prediction_table.FILE_NAME).read_text(encoding="utf-8").rstrip("\n"))
    console.say(f"Wrote {written} prediction(s) of {job.directory} to {out}")


def sample(request: SampleRequest, console: Console) -> None:
    job = Job.trained(request)
    job.spec.require("Sampling", "sample")
    member = job.members[0]
    with member.model(_use(job, request, console, "sampling")) as model:
        images = model.task.sample(model, request.count, request.sample_seed)
    out = Path(request.out or job.directory / "samples.png")
    if model.is_first:
        image_grid.write_png(out, image_grid.tiled(images))
    console.say(f"Wrote {request.count} sample(s) of {member.directory} to {out}")


def export(request: UseRequest, console: Console) -> None:
    job = Job.trained(request)
    use = _use(job, request, console, "exporting")
    for member in job.members:
        out = Path(request.out or job.directory / ("serving" if request.serving else "export"))
        out /= member.directory.relative_to(job.directory)
        with member.model(use) as model:
            model.task.before_export(model)
            if not model.is_first:
                continue
            out = model.export(out, request.serving)
        console.say(f"Wrote step {model.step} of {member.directory} as a SavedModel to {out}")
        if is_misread(out):
            console.say("TensorFlow's loader misreads that name. Move or link the folder first.")


def _use(job: Job, request: UseRequest, console: Console, verb: str) -> ModelOptions:
    """Most models need no data for these commands, so it is opened only when one asks."""
    data = functools.lru_cache()(lambda: open_data(job.spec, console).examples)
    progress = functools.partial(console.on_progress, verb)
    own = functools.partial(job.open_own_data, request.job)
    skips = request.job.on_bad_record == "skip"
    return ModelOptions(
        data, skips, on_progress=progress, options=request.options(), open_own_data=own
    )
