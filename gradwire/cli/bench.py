"""Measures gradwire beside its baselines. Run it on a machine that is otherwise idle."""

import argparse

from gradwire.errors import UsageError
from gradwire.launcher import run_ranks
from gradwire.stack import run_in_stack

# The module of each, and its number of ranks. None is a lone process, without MPI.
BENCHMARKS = {
    "codec": ("gradwire.benchmarks.codec_cost", None),
    "step": ("gradwire.benchmarks.step_time", 2),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="codec, the cost of compressing; step, a U-Net step on two ranks (default: both)",
    )


def run(args: argparse.Namespace) -> int:
    for name in args.names:
        if name not in BENCHMARKS:
            raise UsageError(
                f"There is no benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}."
            )
    for name in args.names or BENCHMARKS:
        module, ranks = BENCHMARKS[name]
        code = run_ranks(["-m", module], ranks) if ranks else run_in_stack(["-m", module])
        if code != 0:
            return code
    return 0
