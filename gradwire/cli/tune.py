"""Finds the fastest split into preprocessors and compute ranks, and prints the command to use."""

import argparse
import os
import shlex
import sys
from pathlib import Path
from typing import Any, Dict, List

from gradwire.cli import job_flags, launcher_flags, train
from gradwire.cli.launcher_flags import whole_number
from gradwire.files import as_argument

_TRAINING_FLAGS = (
    *("model", "on_bad_record", "preset", "batch_size", "seed"),
    *("compressor", "memory", "communicator", "ratio", "precision", "loss_scale"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = parser.add_argument_group("the job, as for train")
    job_flags.add_model(job, "runs/tune; it gets tune.json and tune.html")
    job_flags.add_data(job, "default: generated data")
    job.add_argument("--preset", help="default, or reference")
    job.add_argument("--batch-size", type=whole_number(1), metavar="N", help="examples per rank")
    job.add_argument("--seed", type=whole_number(0), metavar="N", help="(default: 0)")
    launcher_flags.add_ranks(job)
    job_flags.add_delivery(job)
    train.add_exchange(parser)

    search = parser.add_argument_group("the search")
    search.add_argument(
        "--seconds", type=float, default=3.0, help="how long each split is timed for (default: 3)"
    )
    search.add_argument(
        "--confirm",
        type=whole_number(0),
        default=3,
        metavar="N",
        help="how many of the best predictions to run, besides local (default: 3)",
    )
    search.add_argument(
        "--plan-for",
        type=whole_number(1),
        metavar="N",
        help="predict for N ranks on hosts like this one; confirms nothing",
    )
    search.add_argument(
        "--link",
        type=float,
        metavar="MBITS",
        help="for --plan-for, each host's link in Mb/s (default: as measured; on one host 10000)",
    )


def run(args: argparse.Namespace) -> int:
    request = job_flags.request_from(args)
    request["model_dir"] = request["model_dir"] or str(job_flags.RUNS / "tune")
    request["command"] = " ".join(_training_command(request, args.data))
    return job_flags.run_job("tune", request, args.np)


def _training_command(request: Dict[str, Any], data: str) -> List[str]:
    is_checkout = Path(sys.argv[0]).name == "run.py"
    words = ["python", as_argument(sys.argv[0])] if is_checkout else ["gradwire"]
    if data is not None:
        words += ["--data", as_argument(os.path.expanduser(data))]
    for flag in _TRAINING_FLAGS:
        if request[flag] is not None:
            words += [f"--{flag.replace('_', '-')}", shlex.quote(str(request[flag]))]
    settings = [shlex.quote(f"{key}={value}") for key, value in request["set"].items()]
    return words + (["--set", *settings] if settings else [])
