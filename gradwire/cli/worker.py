"""What each rank of `train`, `evaluate`, `predict` and `export` runs, inside the stack."""

import contextlib
import dataclasses
import functools
import json
import sys
import time
from pathlib import Path
from typing import Iterator, List

import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.checkpoints.store import Store
from gradwire.cli import results
from gradwire.cli.console import Console
from gradwire.collectives.group import Group
from gradwire.collectives.host import HostChannel
from gradwire.errors import GradwireError, UsageError
from gradwire.estimators import inference, training
from gradwire.estimators import settings as job_settings
from gradwire.estimators.sessions import session_config
from gradwire.estimators.settings import Request, Settings
from gradwire.estimators.task import Task, TaskData
from gradwire.files import file_lock
from gradwire.models.devices import has_gpu
from gradwire.pipelines.batches import steps_per_epoch

# The ranks of a job that was just killed take a moment to go.
_LOCK_SECONDS = 10
_LISTED_RECORDS = 5


def train(request: Request, model_dir: Path, console: Console) -> None:
    store = Store(model_dir)
    has_checkpoint = bool(store.steps() or store.plain_checkpoint())
    is_resumed = has_checkpoint and (model_dir / job_settings.FILE_NAME).exists()
    saved = job_settings.load(model_dir) if is_resumed else None
    settings = job_settings.resolve(request, saved)
    task = settings.task()
    data = _open_data(task, settings, console)
    params = {**settings.params, **data.derived_params}
    settings = dataclasses.replace(settings, params=params, data_fingerprint=data.fingerprint)
    task = settings.task()
    if saved is not None:
        job_settings.refuse_contradictions(saved, settings, model_dir)
    steps_per_epoch(data.training, settings.params["batch_size"], hvd.size())
    init_from = request["init_from"] and Path(request["init_from"]).expanduser()

    with _owning(model_dir):
        if hvd.rank() == 0:
            settings.save(model_dir)
        notes = _notes(settings)
        grace = settings.grace
        console.say(
            f"{'Resuming' if has_checkpoint else 'Training'} {settings.model} on {hvd.size()} "
            f"rank(s) with {results.describe_compression(settings)} (memory {grace['memory']}, "
            f"{grace['communicator']}), in {model_dir}"
        )
        for note in notes:
            console.say(note)
        trained = training.train(task, data, settings, model_dir, init_from, console.on_step)
        if has_checkpoint and trained.steps == trained.first_step:
            console.say(f"The job is already at step {trained.steps}; a larger --steps goes on.")
        evaluated = _evaluate(task, data, model_dir, console)
        if hvd.rank() == 0:
            result = results.of_training(trained, model_dir, hvd.size())
            results.publish(
                result, evaluated, task, data, settings, model_dir, model_dir, notes, console
            )


def evaluate(request: Request, model_dir: Path, console: Console) -> None:
    settings = _trained_settings(request, model_dir)
    task = settings.task()
    data = _open_data(task, settings, console)
    console.say(f"Evaluating {model_dir} on {hvd.size()} rank(s)")
    evaluated = _evaluate(task, data, model_dir, console)
    if hvd.rank() == 0:
        result = results.of_earlier_training(model_dir, evaluated.step)
        out = Path(request["out"] or model_dir)
        results.publish(result, evaluated, task, data, settings, model_dir, out, [], console)


def predict(request: Request, model_dir: Path, console: Console) -> None:
    out = Path(request["out"] or model_dir / "predictions")
    written, skipped = inference.predict(
        _trained_settings(request, model_dir).task(),
        model_dir,
        Path(request["data_path"]),
        out,
        request["on_bad_record"] == "skip",
        functools.partial(console.on_progress, "predicting"),
    )
    _list_skipped(skipped, console)
    console.say(f"Wrote {written} prediction(s) of {model_dir} to {out}")


def export(request: Request, model_dir: Path, console: Console) -> None:
    if hvd.rank() == 0:
        out = Path(request["out"] or model_dir / "export")
        step = inference.export(_trained_settings(request, model_dir).task(), model_dir, out)
        console.say(f"Wrote step {step} of {model_dir} as a SavedModel to {out}")


def _trained_settings(request: Request, model_dir: Path) -> Settings:
    saved = job_settings.load(model_dir)
    if request["model"] not in (None, saved.model):
        raise UsageError(f"{model_dir} holds a {saved.model}, not a {request['model']}.")
    return job_settings.resolve(request, saved)


def _open_data(task: Task, settings: Settings, console: Console) -> TaskData:
    path = None if settings.data_path is None else Path(settings.data_path)
    if path is not None and not path.exists():
        raise UsageError(f"The job's data was at {path}, which is gone. Name it with --data.")
    data = task.open_data(path, settings.seed, settings.on_bad_record == "skip")
    console.say(f"Data: {data.description}")
    _list_skipped(list(data.skipped), console)
    return data


def _list_skipped(skipped: List[str], console: Console) -> None:
    for message in skipped[:_LISTED_RECORDS]:
        console.warn(f"skipped {message}")
    if len(skipped) > _LISTED_RECORDS:
        console.warn(f"skipped {len(skipped)} records in all.")


def _notes(settings: Settings) -> List[str]:
    if settings.precision == "fp16" and not has_gpu():
        return ["There is no GPU, so fp16 rounds values through float16 and computes in float32."]
    return []


def _evaluate(task: Task, data: TaskData, model_dir: Path, console: Console) -> inference.Evaluated:
    on_progress = functools.partial(console.on_progress, "evaluating")
    evaluated = inference.evaluate(task, data, model_dir, on_progress)
    _list_skipped(list(evaluated.skipped), console)
    return evaluated


class _Taken(Exception):
    pass


@contextlib.contextmanager
def _owning(model_dir: Path) -> Iterator[None]:
    """Keeps other jobs out. It starts once every rank has read what the folder held."""

    def refuse() -> None:
        raise _Taken

    with tf.Graph().as_default(), tf.Session(config=session_config()) as session:
        HostChannel(Group()).allgather(session, None)
    with contextlib.ExitStack() as stack:
        deadline = time.monotonic() + _LOCK_SECONDS
        while hvd.rank() == 0:
            with contextlib.suppress(_Taken):
                stack.enter_context(file_lock(model_dir / "lock", refuse))
                break
            if time.monotonic() > deadline:
                raise UsageError(
                    f"Another job is training in {model_dir}. Use another --model-dir."
                )
            time.sleep(0.2)
        yield


def main() -> None:
    command, request = sys.argv[1], json.loads(sys.argv[2])
    hvd.init()
    tf.logging.set_verbosity(tf.logging.WARN)
    run = {"train": train, "evaluate": evaluate, "predict": predict, "export": export}[command]
    try:
        run(request, Path(request["model_dir"]), Console(hvd.rank(), hvd.size()))
    except OSError as error:
        if error.strerror is None:
            raise
        where = error.filename or request["model_dir"]
        raise GradwireError(f"Cannot use {where}: {error.strerror}.") from None


if __name__ == "__main__":
    main()
