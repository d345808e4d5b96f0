"""Runs the input side alone, and reports what each compute rank got and how fast."""

import argparse

from gradwire.cli import job_flags
from gradwire.cli.launcher_flags import whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data = parser.add_argument_group("the examples")
    job_flags.add_model(data, "runs/pipeline; it gets result.json")
    job_flags.add_data(
        data,
        "without --model, its own format decides the preprocessing, and --set takes "
        "preprocessing, image_size and fast_mode (default: the model's generated data)",
    )
    data.add_argument("--preset", help="the model's, which decides its preprocessing")
    length = data.add_mutually_exclusive_group()
    length.add_argument("--steps", type=whole_number(1), metavar="N", help="batches per rank")
    length.add_argument("--epochs", type=whole_number(1), metavar="N", help="(default: 1)")
    data.add_argument("--batch-size", type=whole_number(1), metavar="N", help="examples per rank")
    data.add_argument("--seed", type=whole_number(0), metavar="N", help="(default: 0)")
    job_flags.add_split(parser, auto=False)


def run(args: argparse.Namespace) -> int:
    request = job_flags.request_from(args)
    request["model_dir"] = request["model_dir"] or str(job_flags.RUNS / "pipeline")
    return job_flags.run_job("pipeline", request, args.np)
