"""Measures gradwire beside its baselines. Run it on a machine that is otherwise idle."""

import argparse
from typing import Optional, Sequence

from gradwire.errors import UsageError
from gradwire.launcher import run_ranks
from gradwire.stack import run_in_stack

# The module of each, and its number of ranks. None is a lone process, without MPI.
BENCHMARKS = {
    "codec": ("gradwire.benchmarks.codec_cost", None),
    "tensors": ("gradwire.benchmarks.many_tensors", None),
    "step": ("gradwire.benchmarks.step_time", 2),
    "holdup": ("gradwire.benchmarks.hold_up", 3),
    "ratings": ("gradwire.benchmarks.ratings_load", None),
}
BY_DEFAULT = ("codec", "tensors", "step", "holdup")
# Those that need data, with what it is, and the rank count of each launch.
WITH_DATA = {
    "quality": ("gradwire.benchmarks.mnist_quality", "MNIST's idx files", [2]),
    "pipeline": ("gradwire.benchmarks.pipeline_cost", "JPEG photographs in class folders", [2, 4]),
    "tuner": ("gradwire.benchmarks.tuner_choice", "JPEG photographs in class folders", [2]),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="codec, the cost of compressing; tensors, that of many small ones; step, a U-Net step "
        "on two ranks; holdup, how long images delay gradients (default: these four); ratings, "
        "loading 20 million of them. Or one that needs --data: quality, MNIST's accuracy under "
        "every compressor, or under those named after it; "
        "pipeline, the cost of loading and moving photographs; tuner, its choices",
    )
    parser.add_argument("--data", metavar="DIR", help="MNIST, or photographs in class folders")


def run(args: argparse.Namespace) -> int:
    if args.names and args.names[0] in WITH_DATA:
        return _run_with_data(args.names[0], args.data, args.names[1:])
    if args.data is not None or set(args.names) & set(WITH_DATA):
        raise UsageError(
            f"{', '.join(WITH_DATA)} each run by themselves, and alone take --data: "
            "`bench NAME --data DIR`."
        )
    for name in args.names:
        if name not in BENCHMARKS:
            known = ", ".join([*BENCHMARKS, *WITH_DATA])
            raise UsageError(f"There is no benchmark {name!r}. Choose from {known}.")
    for name in args.names or BY_DEFAULT:
        module, ranks = BENCHMARKS[name]
        code = run_ranks(["-m", module], ranks) if ranks else run_in_stack(["-m", module])
        if code != 0:
            return code
    return 0


def _run_with_data(name: str, data: Optional[str], others: Sequence[str]) -> int:
    module, wanted, launches = WITH_DATA[name]
    if not data:
        raise UsageError(f"{name} needs the folder of {wanted}: `bench {name} --data DIR`.")
    if others and name != "quality":
        raise UsageError(f"{name} runs by itself: `bench {name} --data DIR`.")
    for ranks in launches:
        code = run_ranks(["-m", module, data, *others], ranks)
        if code != 0:
            return code
    return 0
