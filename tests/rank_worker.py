"""Runs the tests that tests/conftest.py has listed, on one rank. A failure ends the job."""

import ast
import faulthandler
import importlib
import json
import sys
import warnings
from pathlib import Path

import tensorflow.compat.v1 as tf
from mpi4py import MPI

import gradwire.tensorflow as hvd
from gradwire.errors import GradwireWarning
from tests.graph_helpers import OUTER_RANKS

CASE_SECONDS = 60


def main(folder):
    hvd.init(process_sets=[OUTER_RANKS] if MPI.COMM_WORLD.size == 3 else [])
    cases = json.loads((folder / "cases.json").read_text())
    for number, (module, name, params, wants_folder) in enumerate(cases):
        arguments = ast.literal_eval(params)
        if wants_folder:
            arguments["shared_dir"] = folder / str(number)
            arguments["shared_dir"].mkdir(exist_ok=True)
        test = getattr(importlib.import_module(module), name)
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        with tf.Graph().as_default(), warnings.catch_warnings():
            warnings.simplefilter("error", GradwireWarning)
            try:
                test(**arguments)
            except BaseException as error:
                raise AssertionError(f"{name} failed: {error!r}") from error
        (folder / f"{number}.passed-{hvd.rank()}").touch()
        MPI.COMM_WORLD.barrier()
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
