"""Scores a trained model on held-out data, and writes its report anew."""

import argparse

from gradwire.cli import job_flags, launcher_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_flags.add_model(parser)
    job_flags.add_data(parser, "default: the data that the model was trained on")
    parser.add_argument(
        "--out", metavar="DIR", help="for result.json and report.html (default: the job's folder)"
    )
    launcher_flags.add_ranks(parser)


def run(args: argparse.Namespace) -> int:
    return job_flags.run_on_trained("evaluate", args, args.np)
