"""Runs the tests of a checkout. Further arguments go to pytest."""

import argparse
import os
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.stack import run_in_stack

PASSES_ARGUMENTS_ON = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [pytest argument ...]"


def run(args: argparse.Namespace) -> int:
    checkout = Path(__file__).resolve().parents[2]
    if not (checkout / "run.py").exists() or not (checkout / "tests").is_dir():
        raise UsageError("The tests are not installed. Run `python run.py test` in a checkout.")
    here = Path.cwd()
    if checkout not in (here, *here.parents):
        os.chdir(checkout)
    return run_in_stack(["-m", "pytest", *args.others], dev=True)
