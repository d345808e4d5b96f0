"""The list of benchmarks, and the command that runs them."""

import argparse
from typing import List, NamedTuple, Optional, Sequence

from gradwire.benchmarks.pytorch_peer import ensure_pytorch
from gradwire.cli import flags
from gradwire.errors import UsageError
from gradwire.estimators.catalog import DEFAULT_MODEL, TASKS
from gradwire.launcher import run_ranks
from gradwire.stack import run_in_stack

_DIGITS, _PHOTOGRAPHS = "MNIST's idx files", "JPEG photographs in class folders"
_DAGM = "a class of DAGM 2007"


class Benchmark(NamedTuple):
    module: str
    about: str
    launches: Sequence[int] = ()
    """The rank count of each. Without any, it is a lone process."""
    data: Optional[str] = None
    """What --data must hold."""
    choices: Optional[str] = None
    """What the names after its own choose."""


ANY_RANKS = "allreduce"
BENCHMARKS = {
    "codec": Benchmark("codec", "the cost of compressing"),
    "tensors": Benchmark("many_tensors", "that of many small tensors"),
    "step": Benchmark("step_time", "a U-Net step on two ranks of this host", [2]),
    "embeddings": Benchmark("embedding_step", "a step on a large table, beside Horovod's", [2]),
    "links": Benchmark("links", "steps over slow links, beside the peers", choices="models"),
    "kernels": Benchmark("kernels", "real jobs' steps, beside PyTorch's", choices="models"),
    "convolutions": Benchmark("convolutions", "30 networks' layers, beside the stock kernels"),
    "updates": Benchmark("updates", "a step and its bytes under --sync updates, at 10 Mb/s"),
    "dice": Benchmark("dice", "Dice against time at 10 Mb/s", data=_DAGM),
    "sharing": Benchmark(
        "shared_link", "images and gradients on one link of 1 Gb/s", data=_PHOTOGRAPHS
    ),
    "ranks": Benchmark(
        "many_ranks", "alltoall's bytes and accuracy on 4 and 8 ranks", data=_DIGITS
    ),
    "digits": Benchmark(
        "updates_quality", "accuracy under --sync updates on 8 ranks", [8], _DIGITS
    ),
    "holdup": Benchmark("hold_up", "how long images delay gradients", [3]),
    ANY_RANKS: Benchmark(
        "allreduce_rate",
        "the data rate for --model's gradients, on --np ranks or --hosts",
        choices="compressors",
    ),
    "quality": Benchmark(
        "mnist_quality", "accuracy under every compressor", [2], _DIGITS, "compressors"
    ),
    "averaging": Benchmark(
        "averaging_quality", "accuracy under model averaging", [2], _DIGITS, "strategies"
    ),
    "straggler": Benchmark("averaging_straggler", "step rates beside a slow rank", [3]),
    "soak": Benchmark("soak", "exact weights after 30 kills"),
    "memory": Benchmark("memory_growth", "memory over 10,000 steps"),
    "ratings": Benchmark("ratings_load", "loading 20 million ratings"),
    "crops": Benchmark("large_crops", "training crops from large photographs"),
    "pipeline": Benchmark("pipeline", "loading and moving images", [2, 4], _PHOTOGRAPHS),
    "tuner": Benchmark("tuner_choice", "the tuner's choices", [2], _PHOTOGRAPHS),
}
BY_DEFAULT = ("codec", "tensors", "step", "holdup")


def add_bench(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [NAME ...] [option ...]"
    parser.epilog = "\n".join(["benchmarks:", *map(_describe, BENCHMARKS)])
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"see below (default: {' '.join(BY_DEFAULT)})"
    )
    parser.add_argument("--data", metavar="DIR", help="for those that need some")
    own = parser.add_argument_group(f"for {ANY_RANKS}")
    own.add_argument(
        "--model", choices=list(TASKS), metavar="NAME", help=f"(default: {DEFAULT_MODEL})"
    )
    flags.add_ranks(own)


def bench(args: argparse.Namespace) -> int:
    """Measures gradwire beside its baselines. Run it on a machine that is otherwise idle."""
    names = args.names or list(BY_DEFAULT)
    chosen: List[str] = []
    if names[0] in BENCHMARKS and BENCHMARKS[names[0]].choices:
        names, chosen = names[:1], names[1:]
    _check(names, args)
    if names == [ANY_RANKS]:
        program = _program(ANY_RANKS, [args.model or DEFAULT_MODEL, *chosen])
        return run_ranks(program, args.np, flags.job_options(args))
    if names in (["links"], ["kernels"]) and "unet" in (chosen or ["unet"]):
        ensure_pytorch()
    for name in names:
        program = _program(name, [*filter(None, [args.data]), *chosen])
        for ranks in BENCHMARKS[name].launches or [0]:
            code = run_ranks(program, ranks) if ranks else run_in_stack(program)
            if code != 0:
                return code
    return 0


def _check(names: Sequence[str], args: argparse.Namespace) -> None:
    for name in names:
        if name not in BENCHMARKS:
            raise UsageError(
                f"There is no benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}."
            )
        data = BENCHMARKS[name].data
        if len(names) > 1 and (data or BENCHMARKS[name].choices):
            raise UsageError(f"{name} runs by itself: `bench {name}{' --data DIR' * bool(data)}`.")
        if data and not args.data:
            raise UsageError(f"{name} needs the folder of {data}: `bench {name} --data DIR`.")
        if args.data is not None and not data:
            takers = ", ".join(other for other in BENCHMARKS if BENCHMARKS[other].data)
            raise UsageError(f"{name} makes its own data. --data DIR is for {takers}.")
        if name != ANY_RANKS and (args.model or args.np or getattr(args, "hosts", None)):
            raise UsageError(f"--model, --np and --hosts are for `bench {ANY_RANKS}` alone.")


def _program(name: str, arguments: Sequence[str]) -> List[str]:
    return ["-m", f"gradwire.benchmarks.{BENCHMARKS[name].module}", *arguments]


def _describe(name: str) -> str:
    each = BENCHMARKS[name]
    needs = f"; needs {each.data}" if each.data else ""
    choices = f"; further names choose {each.choices}" if each.choices else ""
    return f"  {name:<12}{each.about}{needs}{choices}"
