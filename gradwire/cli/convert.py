"""Writes labelled images as sharded TFRecords in tf-slim's layout."""

import argparse
import json

from gradwire.cli import job_flags, launcher_flags
from gradwire.errors import UsageError
from gradwire.runtime.placement import find_placement
from gradwire.stack import run_in_stack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job_flags.add_data(parser, "labelled images: a folder, a file or a pattern", required=True)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument(
        "--shards",
        type=launcher_flags.whole_number(1),
        metavar="N",
        help="files for each split (default: one for every 1,024 images)",
    )


def run(args: argparse.Namespace) -> int:
    if not args.data or not args.out:
        raise UsageError("--data and --out must not be empty.")
    placement = find_placement()
    if placement and placement.rank > 0:
        return 0
    return run_in_stack(["-m", "gradwire.jobs.convert", json.dumps(vars(args))])
