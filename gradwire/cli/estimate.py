"""Predicts which compressors pay for a model, a link and a number of ranks. It trains nothing."""

import argparse
import json
from typing import List

from gradwire.cli import compressor_lists, job_flags
from gradwire.cli.launcher_flags import positive_number, whole_number
from gradwire.errors import UsageError
from gradwire.runtime.placement import find_placement
from gradwire.stack import run_in_stack

FEWEST_RANKS, MOST_RANKS = 2, 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("the model, from --model-dir or else --model")
    job_flags.add_model(model, "none; any TensorFlow checkpoint will do too")
    model.add_argument("--preset", help="default, or reference")
    model.add_argument(
        "--step-ms",
        type=positive_number,
        metavar="MS",
        help="a step without any exchange (default: the median step in the job's result.json)",
    )
    cluster = parser.add_argument_group("the cluster")
    cluster.add_argument(
        "--link",
        type=positive_number,
        default=1000.0,
        metavar="MBITS",
        help="what each rank can receive, in Mb/s (default: 1000)",
    )
    cluster.add_argument(
        "--latency-ms",
        type=positive_number,
        default=1.0,
        metavar="MS",
        help="an empty collective between two ranks (default: 1, which is Horovod's cycle)",
    )
    cluster.add_argument(
        "--ranks",
        type=_rank_counts,
        default="8",
        metavar="N,...",
        help=f"a table for each, from {FEWEST_RANKS} to {MOST_RANKS} (default: 8)",
    )
    parser.add_argument(
        "--compressors",
        type=compressor_lists.parse,
        metavar="A,B,...",
        help="topk@0.001 has a ratio of its own (default: all, with a ratio of 0.01)",
    )


def run(args: argparse.Namespace) -> int:
    if args.model_dir is None and args.step_ms is None:
        raise UsageError("Give --step-ms, or the --model-dir of a trained job, which knows it.")
    if any(entry.compressor == "auto" for entry in args.compressors or ()):
        raise UsageError("auto picks one of the others when a job starts. Name those.")
    # A checkpoint may be named by its index, which is a file.
    request = job_flags.request_from(argparse.Namespace(**{**vars(args), "model_dir": None}))
    request["model_dir"] = args.model_dir
    placement = find_placement()
    if placement and placement.rank > 0:
        return 0
    return run_in_stack(["-m", "gradwire.jobs.estimate", json.dumps(request)])


def _rank_counts(text: str) -> List[int]:
    return list(dict.fromkeys(map(whole_number(FEWEST_RANKS, MOST_RANKS), text.split(","))))
