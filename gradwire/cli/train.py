"""Trains a model, evaluates it and writes a report. Run again, it resumes."""

import argparse
import hashlib
import json
import re
from pathlib import Path
from typing import Any, Dict, List, Tuple, Union

import gradwire
from gradwire.cli import job_flags, launcher_flags
from gradwire.cli.launcher_flags import whole_number
from gradwire.errors import UsageError
from gradwire.estimators.catalog import DEFAULT_MODEL
from gradwire.jobs import size_schedule
from gradwire.pipelines.io.public_sets import PUBLIC_SETS

# The flags that make a job another job, and not a longer run of the same one.
_DISTINGUISHING = (
    *("data_path", "preset", "set", "seed", "batch_size", "init_from"),
    *("memory", "communicator", "ratio", "precision", "loss_scale", "sweep", "sync"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = add_job(parser, "one in runs/, named after the flags")
    saving = job.add_mutually_exclusive_group()
    saving.add_argument(
        "--checkpoint-every", type=whole_number(1), metavar="STEPS", help="(default: 200)"
    )
    saving.add_argument(
        "--evaluations",
        type=whole_number(1),
        metavar="N",
        help="saves and scores the model N times, evenly spaced (default: scores it at the end)",
    )
    ranks = job_flags.add_split(parser, auto=True)
    ranks.add_argument(
        "--sweep",
        type=_sweep,
        metavar="KEY=A,B,...",
        help="trains an ensemble with one value for each member, in place of one seed for each",
    )
    ranks.add_argument(
        "--schedule",
        type=size_schedule.parse,
        metavar="N@stepS,...",
        help="changes the number of ranks: 4@step100,1@step200 is 4 from step 100, and 1 from 200",
    )
    launcher_flags.add_restarts(ranks)
    add_exchange(parser)


def add_job(parser: argparse.ArgumentParser, model_dir_default: str) -> Any:
    job = parser.add_argument_group("the job")
    job_flags.add_model(job, model_dir_default)
    job_flags.add_data(
        job,
        f"images or ratings, or one of {', '.join(PUBLIC_SETS)}, which is downloaded "
        "(default: the model's own, which needs no download)",
    )
    job.add_argument("--preset", help="default, for a CPU; or reference, the published recipe")
    length = job.add_mutually_exclusive_group()
    length.add_argument("--steps", type=whole_number(0), metavar="N", help="the step to end at")
    length.add_argument("--epochs", type=whole_number(1), metavar="N", help="passes over the data")
    job.add_argument("--batch-size", type=whole_number(1), metavar="N", help="examples per rank")
    job.add_argument("--seed", type=whole_number(0), metavar="N", help="(default: 0)")
    job.add_argument(
        "--init-from", metavar="PATH", help="a model directory or checkpoint to take weights from"
    )
    return job


def add_exchange(parser: argparse.ArgumentParser, has_one_compressor: bool = True) -> Any:
    exchange = parser.add_argument_group("the gradients")
    exchange.add_argument(
        "--sync",
        type=str.lower,
        choices=["sgd", "averaging", "pair", "adaptive"],
        help="sgd averages the gradients (the default); averaging, the models; pair, with one "
        "random peer and without waiting; adaptive is averaging at first, and then sgd",
    )
    if has_one_compressor:
        exchange.add_argument(
            "--compressor",
            type=str.lower,
            help=f"{', '.join(compressor_names())}; or auto, which measures and picks one "
            "(default: none)",
        )
    exchange.add_argument(
        "--memory",
        type=str.lower,
        help="none, residual, or the compressor's own (default: what suits it)",
    )
    exchange.add_argument(
        "--communicator",
        type=str.lower,
        help="allreduce, allgather, alltoall or broadcast (default: what suits it)",
    )
    exchange.add_argument(
        "--ratio", type=float, help="the share of elements that a sparsifier sends (default: 0.01)"
    )
    exchange.add_argument("--precision", choices=["fp32", "fp16"], help="(default: fp32)")
    exchange.add_argument(
        "--loss-scale",
        type=_loss_scale,
        metavar="SCALE",
        help="dynamic, none or a number (default: dynamic with fp16, else none)",
    )
    return exchange


def run(args: argparse.Namespace) -> int:
    request = job_flags.request_from(args)
    if request["sweep"]:
        if request["delivery"] == "shard":
            raise UsageError("--sweep trains an ensemble, which needs --delivery replicate.")
        request["delivery"] = "replicate"
    if request["model_dir"] is None:
        request["model_dir"] = str(default_model_dir(request, request["compressor"] or "none"))
    if request["schedule"]:
        _check_schedule(request)
        request["np"] = args.np = size_schedule.size_at(request["schedule"], 0) or args.np
    return job_flags.run_job("train", request, args.np)


def _check_schedule(request: Dict[str, Any]) -> None:
    first = size_schedule.size_at(request["schedule"], 0)
    if first is not None and request["np"] not in (None, first):
        raise UsageError(
            f"--np {request['np']} contradicts --schedule {first}@step0. Leave --np out."
        )
    if request["delivery"] == "replicate":
        raise UsageError("--schedule cannot resize an ensemble, which has a member on each rank.")
    if request["preprocessors"] == job_flags.AUTO:
        raise UsageError("--schedule needs a number for --preprocessors. `tune` finds one.")


def compressor_names() -> List[str]:
    """Read off the file names, since help must work without TensorFlow."""
    folder = Path(gradwire.__file__).parent / "compression" / "compressors"
    return sorted(path.stem for path in folder.glob("[a-z]*.py"))


def _sweep(text: str) -> Tuple[str, List[str]]:
    key, _, values = text.partition("=")
    parts = [value.strip() for value in values.split(",")]
    if not key.strip() or not all(parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not like learning_rate=0.001,0.003")
    return key.strip().replace("-", "_"), parts


def _loss_scale(text: str) -> Union[str, float]:
    if text.lower() in ("dynamic", "none"):
        return text.lower()
    try:
        return launcher_flags.positive_number(text)
    except argparse.ArgumentTypeError:
        message = f"{text!r} is not dynamic, none or a number above 0"
        raise argparse.ArgumentTypeError(message) from None


def default_model_dir(request: Dict[str, Any], kind: str) -> Path:
    """The same command finds its folder again, and a different job gets its own."""
    parts = [request["model"] or DEFAULT_MODEL, kind]
    if request["delivery"] == "replicate":
        parts.append("ensemble")
    if request.get("data_path"):
        parts.append(Path(request["data_path"]).name[:40])
    others = {flag: request[flag] for flag in _DISTINGUISHING if request.get(flag)}
    if others:
        parts.append(hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()[:6])
    return job_flags.RUNS / re.sub(r"[^\w.-]+", "_", "-".join(parts))
