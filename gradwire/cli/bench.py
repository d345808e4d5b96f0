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
}
QUALITY = "quality"
_QUALITY_USAGE = f"`bench {QUALITY} [COMPRESSOR ...] --data DIR`."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="codec, the cost of compressing; tensors, that of many small ones; step, a U-Net step "
        "on two ranks (default: these three). "
        f"Or {QUALITY}, MNIST's accuracy under every compressor, or under those named after it",
    )
    parser.add_argument("--data", metavar="DIR", help=f"for {QUALITY}: MNIST's four idx files")


def run(args: argparse.Namespace) -> int:
    if args.names[:1] == [QUALITY]:
        return _run_quality(args.data, args.names[1:])
    if args.data is not None or QUALITY in args.names:
        raise UsageError(f"{QUALITY} runs by itself, and alone takes --data: {_QUALITY_USAGE}")
    for name in args.names:
        if name not in BENCHMARKS:
            raise UsageError(
                f"There is no benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}, {QUALITY}."
            )
    for name in args.names or BENCHMARKS:
        module, ranks = BENCHMARKS[name]
        code = run_ranks(["-m", module], ranks) if ranks else run_in_stack(["-m", module])
        if code != 0:
            return code
    return 0


def _run_quality(data: Optional[str], compressors: Sequence[str]) -> int:
    if not data:
        raise UsageError(f"{QUALITY} needs the folder of MNIST's idx files: {_QUALITY_USAGE}")
    return run_ranks(["-m", "gradwire.benchmarks.mnist_quality", data, *compressors], 2)
