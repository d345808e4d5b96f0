"""What each rank of a command runs: `-m gradwire.jobs.__main__ COMMAND REQUEST`."""

import gc
import os
import sys
import traceback
from typing import Any, Callable, Dict, Optional, Tuple, Type

import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire import compat
from gradwire.errors import GradwireError
from gradwire.files import reporting_storage_errors
from gradwire.jobs import compare, estimate, evaluate, pipeline, predict, request, train, tune
from gradwire.jobs.console import Console
from gradwire.pipelines.io.downloads import ensure_on_this_host
from gradwire.runtime.failure import end_rank
from gradwire.user_code import is_users_file

_WHOLE_TRACEBACK = "GRADWIRE_TRACEBACK"

# The kind of each command's request, and the function that takes it.
COMMANDS: Dict[str, Tuple[Type[request.Request], Callable[[Any, Console], None]]] = {
    "train": (request.TrainRequest, train.train),
    "evaluate": (request.UseRequest, evaluate.evaluate),
    "predict": (request.UseRequest, predict.predict),
    "sample": (request.SampleRequest, predict.sample),
    "export": (request.UseRequest, predict.export),
    "pipeline": (request.Request, pipeline.run_input),
    "tune": (request.TuneRequest, tune.tune),
    "compare": (request.CompareRequest, compare.take_turn),
    "estimate": (request.EstimateRequest, estimate.estimate),
}


def run(name: str, text: str) -> None:
    """On every rank, once Horovod has started."""
    kind, command = COMMANDS[name]
    given, console = kind.from_json(text), Console(hvd.rank(), hvd.size())
    try:
        with reporting_storage_errors(given.model_dir or "--model-dir"):
            ensure_on_this_host(given.job.data_path)
            command(given, console)
    except Exception as error:
        console.log(f"error: {error}")
        raise


def _users_traceback(error: Exception) -> Optional[str]:
    """The frames of the user's own files. None where the fault may well be gradwire's."""
    frames = list(traceback.extract_tb(error.__traceback__))
    message = "".join(traceback.format_exception_only(type(error), error))
    if isinstance(error, tf.errors.OpError):
        if error.op is not None:  # Where it was built says more than where it ran.
            frames += [traceback.FrameSummary(*each[:3]) for each in error.op.traceback]
        message = f"{type(error).__name__}: {error.message}\n"
    frames = [each for each in frames if is_users_file(each.filename)]
    if not frames and not isinstance(error, (tf.errors.OpError, SyntaxError)):
        return None
    heading = f"Traceback (your code alone; {_WHOLE_TRACEBACK}=1 shows all):\n"
    return "".join([heading, *traceback.format_list(frames), message])


def _main() -> None:
    gc.freeze()  # Taking TensorFlow's modules apart would add half a second to the exit.
    name, text = sys.argv[1:]
    # A user's file may parse its own flags as it is imported, and then gets their defaults.
    del sys.argv[1:]
    tf.flags.FLAGS(sys.argv)
    tf.logging.set_verbosity(tf.logging.WARN)
    try:
        hvd.init()
        # Their notices are hidden anyway, and they take a tenth of the time of building a graph.
        with compat.without_deprecation_checks():
            run(name, text)
    except Exception as error:
        has_code = request.Request.from_json(text).job.code
        if isinstance(error, GradwireError) or not has_code or os.environ.get(_WHOLE_TRACEBACK):
            raise
        end_rank(error, _users_traceback(error))


if __name__ == "__main__":
    _main()
