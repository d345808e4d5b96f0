"""What each rank of the commands on a model runs, inside the stack."""

import functools
import json
import sys
from pathlib import Path
from typing import Callable, Dict

import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.cli import comparison_job, evaluation, input_job, training_job, tuning_job
from gradwire.cli.console import Console
from gradwire.cli.opening import open_data, trained_job
from gradwire.errors import GradwireError, UsageError
from gradwire.estimators import image_grid, inference
from gradwire.estimators.settings import Request


def evaluate(request: Request, console: Console) -> None:
    job = trained_job(request)
    data = open_data(job.settings, console)
    console.say(f"Evaluating {job.directory} on {hvd.size()} rank(s)")
    out = Path(request["out"] or job.directory)
    evaluation.publish(job, None, data, out, [], console)


def predict(request: Request, console: Console) -> None:
    job = trained_job(request)
    out = Path(request["out"] or job.directory / "predictions")
    (task, directory), *voters = [(one.settings.task(), one.directory) for one in job.members]
    if not task.predicts_for_its_data and request.get("data_path") is None:
        raise UsageError(f"predict needs --data for {job.settings.model}: the inputs to work on.")
    written, skipped = inference.predict(
        task,
        directory,
        open_data(job.settings, console)
        if task.predicts_for_its_data
        else Path(request["data_path"]),
        out,
        request["on_bad_record"] == "skip",
        functools.partial(console.on_progress, "predicting"),
        voters,
    )
    console.list_skipped(skipped)
    console.say(f"Wrote {written} prediction(s) of {job.directory} to {out}")


def sample(request: Request, console: Console) -> None:
    job = trained_job(request)
    model, count = job.members[0], request["count"]
    images = model.settings.task().sample(model.directory, count, request["sample_seed"])
    out = Path(request["picture"] or job.directory / "samples.png")
    if hvd.rank() == 0:
        image_grid.write_png(out, image_grid.tiled(images))
    console.say(f"Wrote {count} sample(s) of {model.directory} to {out}")


def export(request: Request, console: Console) -> None:
    job = trained_job(request)
    for model in job.members if hvd.rank() == 0 else ():
        out = Path(request["out"] or job.directory / "export")
        out /= model.directory.relative_to(job.directory)
        step = inference.export(model.settings.task(), model.directory, out)
        console.say(f"Wrote step {step} of {model.directory} as a SavedModel to {out}")


COMMANDS: Dict[str, Callable[[Request, Console], None]] = {
    "train": training_job.train,
    "evaluate": evaluate,
    "predict": predict,
    "sample": sample,
    "export": export,
    "pipeline": input_job.run_input,
    "tune": tuning_job.tune,
    "compare": comparison_job.take_turn,
}


def main() -> None:
    command, request = sys.argv[1], json.loads(sys.argv[2])
    hvd.init()
    tf.logging.set_verbosity(tf.logging.WARN)
    try:
        COMMANDS[command](request, Console(hvd.rank(), hvd.size()))
    except OSError as error:
        if error.strerror is None:
            raise
        where = error.filename or request["model_dir"]
        raise GradwireError(f"Cannot use {where}: {error.strerror}.") from None


if __name__ == "__main__":
    main()
