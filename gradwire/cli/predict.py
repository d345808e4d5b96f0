"""Writes a trained model's prediction for each input, such as a mask for each image."""

import argparse

from gradwire.cli import job_flags, launcher_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_flags.add_model(parser)
    job_flags.add_data(
        parser, "an image, or a folder of them; for ncf, by default the ratings it was trained on"
    )
    parser.add_argument("--out", metavar="DIR", help="default: predictions/ in the job's folder")
    launcher_flags.add_ranks(parser)


def run(args: argparse.Namespace) -> int:
    return job_flags.run_on_trained("predict", args, args.np)
