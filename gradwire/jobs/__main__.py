"""What each rank of the commands on a model runs, inside the stack."""

import functools
import json
import sys
from pathlib import Path
from typing import Callable, Dict

import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.checkpoints.aliases import is_misread
from gradwire.errors import UsageError
from gradwire.estimators import image_grid
from gradwire.estimators.loop import inference
from gradwire.files import reporting_storage_errors
from gradwire.jobs import compare as comparison_job
from gradwire.jobs import evaluate as evaluation
from gradwire.jobs import pipeline as input_job
from gradwire.jobs import train as training_job
from gradwire.jobs import tune as tuning_job
from gradwire.jobs.console import Console
from gradwire.jobs.opening import open_data, trained_job
from gradwire.jobs.spec import Request


def evaluate(request: Request, console: Console) -> None:
    job = trained_job(request)
    data = open_data(job.settings, console)
    console.say(f"Evaluating {job.directory} on {hvd.size()} rank(s)")
    out, changes = evaluation.destination(job, data, request["out"])
    notes = []
    if changes:
        notes.append(f"This is not the job's own result: it was trained with {', '.join(changes)}.")
        console.say(notes[0])
    evaluation.publish(job, None, data, out, notes, console, is_own=not changes)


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
        if is_misread(out):
            console.say("TensorFlow's loader misreads that name. Move or link the folder first.")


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
    with reporting_storage_errors(request["model_dir"]):
        COMMANDS[command](request, Console(hvd.rank(), hvd.size()))


if __name__ == "__main__":
    main()
