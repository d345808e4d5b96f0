"""What each rank of a command runs: `-m gradwire.jobs.__main__ [--check] COMMAND REQUEST`."""

import sys
import warnings
from typing import Any, Callable, NamedTuple, Type

import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.errors import GradwireWarning
from gradwire.files import reporting_storage_errors
from gradwire.jobs import compare, estimate, evaluate, pipeline, predict, request, train, tune
from gradwire.jobs.console import Console
from gradwire.jobs.job import Job


class Command(NamedTuple):
    request: Type[request.Request]
    run: Callable[[Any, Console], None]
    check: Callable[[Any], object] = lambda request: None
    """Refuses misspelt names and impossible values, without any ranks."""


COMMANDS = {
    "train": Command(request.TrainRequest, train.train, train.check),
    "evaluate": Command(request.UseRequest, evaluate.evaluate, Job.trained),
    "predict": Command(request.UseRequest, predict.predict, Job.trained),
    "sample": Command(request.SampleRequest, predict.sample, Job.trained),
    "export": Command(request.UseRequest, predict.export, Job.trained),
    "pipeline": Command(request.Request, pipeline.run_input, pipeline.check),
    "tune": Command(request.TuneRequest, tune.tune, tune.check),
    "compare": Command(request.CompareRequest, compare.take_turn, compare.check),
    "estimate": Command(request.EstimateRequest, estimate.estimate),
}


def run(name: str, text: str) -> None:
    """On every rank, once Horovod has started."""
    given, console = COMMANDS[name].request.from_json(text), Console(hvd.rank(), hvd.size())
    try:
        with reporting_storage_errors(given.model_dir or "--model-dir"):
            COMMANDS[name].run(given, console)
    except Exception as error:
        console.log(f"error: {error}")
        raise


def check(name: str, text: str) -> None:
    given = COMMANDS[name].request.from_json(text)
    with reporting_storage_errors(given.model_dir), warnings.catch_warnings():
        warnings.simplefilter("ignore", GradwireWarning)  # The ranks give them.
        COMMANDS[name].check(given)


if __name__ == "__main__":
    tf.logging.set_verbosity(tf.logging.WARN)
    if sys.argv[1] == "--check":
        check(*sys.argv[2:])
    else:
        hvd.init()
        run(*sys.argv[1:])
