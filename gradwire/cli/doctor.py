"""Describes the stack, and checks it, and any --hosts, with a small job."""

import argparse

from gradwire.cli.launcher_flags import add_ranks, job_options
from gradwire.launcher import run_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_ranks(parser)


def run(args: argparse.Namespace) -> int:
    return run_ranks(["-m", "gradwire.jobs.doctor"], args.np, job_options(args))
