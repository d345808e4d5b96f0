"""Runs your own script on several ranks, in the stack."""

import argparse
from pathlib import Path

from gradwire.cli.launcher_flags import add_ranks, add_restarts, job_options
from gradwire.errors import UsageError
from gradwire.launcher import run_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--np N] [option ...] (script.py | -m module) [argument ...]"
    add_ranks(parser)
    add_restarts(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="the script, and its arguments as it takes them"
    )


def run(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise UsageError("Name the script to run, as in `gradwire launch --np 2 train.py`.")
    if args.is_module:
        return run_ranks(["-m", *program], args.np, job_options(args))
    if not Path(program[0]).exists():
        is_python = program[0].startswith("python")
        hint = " Give the script alone: the stack has its own Python." if is_python else ""
        raise UsageError(f"{program[0]}: no such script.{hint}")
    return run_ranks(program, args.np, job_options(args))
