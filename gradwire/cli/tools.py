"""The commands that have no job: for a user's script, for data, and for the stack."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import List

from gradwire.cli import flags
from gradwire.errors import UsageError
from gradwire.files import user_path
from gradwire.jobs import values
from gradwire.launcher import run_ranks
from gradwire.runtime.placement import ALONE, find_placement
from gradwire.stack import ensure_stack, run_in_stack
from gradwire.stack.choice import own_stack_fault
from gradwire.stack.private import choose_stack

# Each is a module of benchmarks/ that has a `main`, with the data that it needs.
_BENCHMARKS = {
    **dict.fromkeys(["codec", "convolutions", "kernels", "links", "updates"]),
    **dict.fromkeys(["starts", "losses", "kills"]),
    "dice": "--data DIR, with a class of DAGM 2007",
    "sites": "--data DIR, with MNIST",
    **dict.fromkeys(["inputs", "pipeline"], "--data DIR, with JPEG photographs in class folders"),
}


def add_launch(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--np N] [option ...] (script.py | -m module) [argument ...]"
    flags.add_ranks(parser)
    flags.add_restarts(parser)
    flags.add_losses(parser)
    flags.add_requirements(parser)
    flags.add_link(parser)
    exchange = parser.add_argument_group("for a plain Horovod script, which need not be changed")
    exchange.add_argument(
        "--compressor", type=values.compressor, metavar="NAME", help="such as topk or topk+sign"
    )
    flags.add_section(exchange, "compression")
    exchange.add_argument(
        "--sync",
        type=str.lower,
        choices=["sgd", "updates"],
        help="whether gradients are compressed (the default), or the change of the weights",
    )
    exchange.add_argument(
        "--sync-every", type=values.whole_number(1), metavar="STEPS", help="for --sync updates"
    )
    exchange.add_argument(
        "--sync-delay",
        type=values.whole_number(0),
        metavar="STEPS",
        help="for --sync updates: how much later a message is used, to hide the link (default: 0)",
    )
    flags.add_setting(exchange, "kernels", help="the faster CPU kernels (default: stock)")
    exchange.add_argument(
        "--precision", choices=["fp32", "bf16"], help="of the convolutions, with the faster kernels"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="the script, and its arguments as it takes them"
    )


def launch(args: argparse.Namespace) -> int:
    """Runs your own script on several ranks, in the stack."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise UsageError("Name the script to run, as in `gradwire launch --np 2 train.py`.")
    if not args.is_module and not Path(program[0]).exists():
        is_python = program[0].startswith("python")
        hint = " Give the script alone: the stack has its own Python." if is_python else ""
        raise UsageError(f"{program[0]}: no such script.{hint}")
    if args.is_module:
        program = ["-m", *program]
    python_args = [*_with_kernels(args), *_compressing(args), *program]
    return run_ranks(python_args, args.np, flags.job_options(args))


def _with_kernels(args: argparse.Namespace) -> List[str]:
    if args.kernels in (None, "stock"):
        if args.precision == "bf16":
            raise UsageError("--precision bf16 goes with --kernels onednn.")
        return []
    program = "from gradwire.unchanged import with_kernels; with_kernels()"
    return ["-c", program, args.kernels, args.precision or "fp32"]


def _compressing(args: argparse.Namespace) -> List[str]:
    """The program that goes before the script, if any."""
    for flag, value in (("--sync-every", args.sync_every), ("--sync-delay", args.sync_delay)):
        if value and args.sync != "updates":
            raise UsageError(f"{flag} goes with --sync updates.")
    if args.compressor is None:
        for flag in ("ratio", "memory", "communicator", "sync"):
            if getattr(args, flag) is not None:
                raise UsageError(f"--{flag} goes with --compressor, as in --compressor topk+sign.")
        return []
    settings = {part: getattr(args, part) for part in ("compressor", "memory", "communicator")}
    updates = {"exchange": "updates", "sync_every": args.sync_every or 1}
    updates["sync_delay"] = args.sync_delay or 0
    settings.update(compress_ratio=args.ratio, optimizer=updates if args.sync == "updates" else {})
    return ["-c", "from gradwire.unchanged import main; main()", json.dumps(settings)]


def add_convert(parser: argparse.ArgumentParser) -> None:
    flags.add_data(parser, "labelled images: a folder, a file or a pattern", required=True)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument(
        "--shards",
        type=values.whole_number(1),
        metavar="N",
        help="files for each split (default: one for every 1,024 images)",
    )


def convert(args: argparse.Namespace) -> int:
    """Writes labelled images as sharded TFRecords in tf-slim's layout."""
    if not args.data or not args.out:
        raise UsageError("--data and --out must not be empty.")
    if (find_placement() or ALONE).rank > 0:
        return 0
    return run_in_stack(["-m", "gradwire.jobs.convert", json.dumps(vars(args))])


def add_setup(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument(
        "--gpu",
        action="store_true",
        help="have jobs use tensorflow-gpu and CUDA 10.0, for cards up to the V100 and T4",
    )
    kinds.add_argument("--cpu", action="store_true", help="undo --gpu")
    parser.epilog = "The private stack and the ops go under $GRADWIRE_HOME (~/.cache/gradwire)."


def setup(args: argparse.Namespace) -> int:
    """Sets up the stack and the ops, so that no later run needs the network or a compiler."""
    if args.gpu and own_stack_fault() is None:
        raise UsageError(
            f"{sys.executable} has a stack of its own, which its jobs would go on using. Run "
            "`setup --gpu`, and the jobs, with a Python that has none."
        )
    if args.gpu or args.cpu and own_stack_fault():
        choose_stack(args.gpu)
    stack = ensure_stack(verify=True)
    if stack.is_private and own_stack_fault(library_only=True) is None:
        # The user's scripts will run in their own stack, which needs its own build of the ops.
        ensure_stack(library_only=True)
    print(f"Ready: {stack.python}")
    return 0


def doctor(args: argparse.Namespace) -> int:
    """Describes the stack, and checks it, and any --hosts, with a small job."""
    return run_ranks(["-m", "gradwire.jobs.doctor"], args.np, flags.job_options(args))


def add_bench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", choices=list(_BENCHMARKS), default="codec")
    parser.add_argument("--data", metavar="DIR", help="for dice, sites, inputs and pipeline")


def bench(args: argparse.Namespace) -> int:
    """Runs one of a checkout's benchmarks, which docs/benchmarks.md describes."""
    needed = _BENCHMARKS[args.name]
    if bool(needed) != bool(args.data):
        raise UsageError(f"bench {args.name} takes {needed or 'no --data'}.")
    data = [os.path.abspath(user_path(args.data))] if needed else []
    os.chdir(_checkout("bench"))
    os.environ["GRADWIRE_HOST_PYTHON"] = sys.executable
    program = f"import sys; from benchmarks.{args.name} import main; main(*sys.argv[1:])"
    return run_in_stack(["-c", program, *data], dev=True)


def add_test(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [pytest argument ...]"


def test(args: argparse.Namespace) -> int:
    """Runs the tests of a checkout. Further arguments go to pytest."""
    checkout, here = _checkout("test"), Path.cwd()
    if checkout not in (here, *here.parents):
        os.chdir(checkout)
    return run_in_stack(["-m", "pytest", *args.others], dev=True)


def _checkout(command: str) -> Path:
    folder = Path(__file__).resolve().parents[2]
    if not (folder / "run.py").exists() or not (folder / "tests").is_dir():
        raise UsageError(
            f"The tests and benchmarks are not installed. Run `python run.py {command}` in a "
            "checkout."
        )
    return folder
