"""Describes the stack, and checks it with a small job."""

import argparse

from gradwire.launcher import run_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--np", type=int, metavar="N", help="ranks to check with (default: 2)")


def run(args: argparse.Namespace) -> int:
    return run_ranks(["-m", "gradwire.cli.diagnosis"], args.np)
