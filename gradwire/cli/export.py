"""Writes a trained model as a SavedModel that needs only TensorFlow."""

import argparse

from gradwire.cli import job_flags
from gradwire.runtime.placement import find_placement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_flags.add_model(parser)
    parser.add_argument("--out", metavar="DIR", help="default: export/ in the job's folder")
    parser.add_argument("--np", "-np", type=int, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    return job_flags.run_on_trained("export", args, None if find_placement() else 1)
