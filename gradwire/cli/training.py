"""The commands that train a model, or that plan its training."""

import argparse
import dataclasses
import hashlib
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any, Dict, List, Union

from gradwire.cli import flags
from gradwire.cli.start import RUNS, start
from gradwire.compression.catalog import NAMES
from gradwire.errors import TrainingError, UsageError
from gradwire.estimators import catalog
from gradwire.files import as_argument
from gradwire.jobs import size_schedule, values
from gradwire.jobs.comparison import MOST_ROWS, MOST_SEEDS, Comparison, Row, runs_of
from gradwire.jobs.request import (
    AUTO,
    DEFINING,
    CompareRequest,
    EstimateRequest,
    Request,
    TrainRequest,
    TuneRequest,
)
from gradwire.jobs.settings import spelling
from gradwire.jobs.values import positive_number, whole_number
from gradwire.runtime.placement import find_placement
from gradwire.user_code import Reference

_DEFAULT_ROWS = "none,fp16,topk,powersgd"
_FEWEST_RANKS, _MOST_RANKS = 2, 1024


def add_train(parser: argparse.ArgumentParser) -> None:
    job = flags.add_job(parser, "one in runs/, named after the flags")
    flags.add_training(job)
    flags.add_section(job.add_mutually_exclusive_group(), "saving")
    job.add_argument(
        "--checkpoint-seconds",
        type=values.seconds,
        metavar="SECONDS",
        help="the longest time without a checkpoint; 0 has them come only by steps (default: as "
        "short as costs under 2%% of the time, and at most 600)",
    )
    job.add_argument(
        "--profile",
        action="store_true",
        help="writes trace.json, ten steps of every rank for Perfetto or chrome://tracing",
    )
    ranks = flags.add_split(parser, auto=True)
    ranks.add_argument(
        "--sweep",
        type=values.sweep,
        metavar="KEY=A,B,...",
        help="trains an ensemble with one value for each member, in place of one seed for each",
    )
    ranks.add_argument(
        "--schedule",
        type=size_schedule.parse,
        metavar="N@stepS,...",
        help="changes the number of ranks: 4@step100,1@step200 is 4 from step 100, and 1 from 200",
    )
    flags.add_restarts(ranks)
    flags.add_losses(ranks)
    flags.add_link(ranks)
    flags.add_exchange(parser)


def train(args: argparse.Namespace) -> int:
    """Trains a model, evaluates it and writes a report. Run again, it resumes."""
    if args.sweep:
        if args.delivery == "shard":
            raise UsageError("--sweep trains an ensemble, which needs --delivery replicate.")
        args.delivery = "replicate"
    swept, swept_values = args.sweep or (None, None)
    request = flags.request_from(args, TrainRequest, swept=swept, swept_values=swept_values)
    model_dir = request.model_dir or default_model_dir(request, args.compressor or "none")
    if args.min_hosts and args.delivery == "replicate":
        raise UsageError("--min-hosts cannot resize an ensemble, which has a member on each rank.")
    if args.schedule:
        _check_schedule(args)
        args.np = size_schedule.size_at(args.schedule, 0) or args.np
    return start("train", dataclasses.replace(request, model_dir=model_dir), args)


def _check_schedule(args: argparse.Namespace) -> None:
    first = size_schedule.size_at(args.schedule, 0)
    if first is not None and args.np not in (None, first):
        raise UsageError(f"--np {args.np} contradicts --schedule {first}@step0. Leave --np out.")
    if args.delivery == "replicate":
        raise UsageError("--schedule cannot resize an ensemble, which has a member on each rank.")
    if args.min_hosts:
        raise UsageError("--schedule and --min-hosts both choose the number of ranks. Give one.")
    if args.preprocessors == AUTO:
        raise UsageError("--schedule needs a number for --preprocessors. `tune` finds one.")


def default_model_dir(request: Request, kind: str) -> str:
    """The same command finds its folder again, and a different job gets its own."""
    job, model = request.job, request.job.model or catalog.DEFAULT_MODEL
    parts = [catalog.title(model), Reference.parse(kind).title]
    if request.layout.delivery == "replicate":
        parts.append("ensemble")
    if job.data_path:
        parts.append(Path(job.data_path).name[:40])
    others: Dict[str, Any] = {flag: getattr(job, flag) for flag in DEFINING if getattr(job, flag)}
    if isinstance(request, TrainRequest) and request.swept:
        others["sweep"] = [request.swept, request.swept_values]
    for flag, built_in in (("model", catalog.TASKS), ("compressor", NAMES)):
        if others.get(flag) in built_in:  # The name says it all.
            del others[flag]
    if others:
        parts.append(hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()[:6])
    return str(RUNS / re.sub(r"[^\w.-]+", "_", "-".join(parts)))


def add_compare(parser: argparse.ArgumentParser) -> None:
    job = flags.add_job(parser, "one in runs/; it gets a model directory for each compressor")
    flags.add_training(job)
    flags.add_setting(job, "evaluations", help="how many points each curve has (default: 5)")
    job.add_argument(
        "--seeds",
        type=_seeds,
        metavar="N",
        help="trains each row from N seeds, or from those listed, as in 1,5,7; the table then has "
        "means and spreads",
    )
    ranks = flags.add_split(parser, auto=False)
    flags.add_restarts(ranks)
    flags.add_link(ranks)
    flags.add_exchange(parser, has_one_compressor=False).add_argument(
        "--compressors",
        type=_rows,
        metavar="A,B,...",
        help="names, or your own file.py:Class; topk+sign@0.001@sync=updates has a ratio and a "
        f"setting of its own (default: the folder's, or {_DEFAULT_ROWS})",
    )


def compare(args: argparse.Namespace) -> int:
    """Trains one job under several compressors, and writes a table and a report. It resumes."""
    if find_placement():
        raise UsageError("compare starts a job for each compressor. Run it without mpirun or srun.")
    if args.delivery == "replicate":
        raise UsageError("An ensemble exchanges no gradients, so there is nothing to compare.")
    request = flags.request_from(args, CompareRequest, seeds=())
    out = request.model_dir or default_model_dir(request, "compare")
    saved = Comparison.load(Path(out), request.job)
    named = args.compressors or saved and list(map(str, saved.rows))
    rows = named or _DEFAULT_ROWS.split(",")
    first = (args.seed if args.seed is not None else saved and saved.flags.seed) or 0
    seeds = args.seeds or (saved.seeds if saved else ())
    seeds = list(range(first, first + seeds) if isinstance(seeds, int) else seeds)
    request = dataclasses.replace(
        request, model_dir=out, compressors=rows, is_default=not named, seeds=seeds
    )
    code = 0
    for turn, run in enumerate(runs_of(list(map(Row.parse, rows)), seeds, first)):
        code = start("compare", dataclasses.replace(request, turn=turn), args)
        if code == TrainingError.exit_code:  # That it diverges is a finding, too.
            request.failed.append(run.name)
        elif code != 0:
            return code
    if code != 0:
        code = start("compare", request, args)
    return code or (TrainingError.exit_code if request.failed else 0)


def add_tune(parser: argparse.ArgumentParser) -> None:
    job = flags.add_job(parser, "runs/tune; it gets tune.json and tune.html")
    flags.add_ranks(job)
    flags.add_delivery(job)
    flags.add_exchange(parser)
    search = parser.add_argument_group("the search")
    search.add_argument(
        "--seconds", type=float, help="how long each split is timed for (default: 3)"
    )
    search.add_argument(
        "--confirm",
        type=whole_number(0),
        metavar="N",
        help="how many of the best predictions to run, besides local (default: 3)",
    )
    search.add_argument(
        "--plan-for",
        type=whole_number(1),
        metavar="N",
        help="predict for N ranks on hosts like this one; confirms nothing",
    )
    search.add_argument(
        "--link",
        type=float,
        metavar="MBITS",
        help="for --plan-for, each host's link in Mb/s (default: as measured; on one host 10000)",
    )
    _add_round_trip(search, "for --plan-for, the round trip between hosts (default: as measured)")


def _add_round_trip(group: flags.Group, help: str) -> None:
    group.add_argument(
        "--link-delay", dest="round_trip_ms", type=values.round_trip_ms, metavar="MS", help=help
    )


def tune(args: argparse.Namespace) -> int:
    """Finds the fastest split into preprocessors and compute ranks, and prints the command."""
    request = flags.request_from(args, TuneRequest)
    out, command = request.model_dir or str(RUNS / "tune"), _training_command(request, args)
    return start(
        "tune", dataclasses.replace(request, model_dir=out, training_command=command), args
    )


def _training_command(request: Request, args: argparse.Namespace) -> str:
    program = request.command_line[: 2 if request.command_line[0] == "python" else 1]
    words = list(map(as_argument, program))
    if args.data is not None:
        words += ["--data", as_argument(os.path.expanduser(args.data))]
    for flag, value in request.job.given().items():
        if flag in (*DEFINING, "on_bad_record") and flag not in ("data_path", "set"):
            words += [spelling(flag), shlex.quote(str(value))]
    if args.requirements is not None:
        words += ["--requirements", as_argument(args.requirements)]
    settings = [shlex.quote(f"{key}={value}") for key, value in request.job.set.items()]
    return " ".join(words + (["--set", *settings] if settings else []))


def add_pipeline(parser: argparse.ArgumentParser) -> None:
    data = parser.add_argument_group("the examples")
    flags.add_model(data, "runs/pipeline; it gets result.json")
    flags.add_data(
        data,
        "without --model, its own format decides the preprocessing, and --set takes "
        "preprocessing, image_size and fast_mode (default: the model's generated data)",
    )
    length = data.add_mutually_exclusive_group()
    flags.add_setting(length, "steps", type=whole_number(1), help="batches per rank")
    flags.add_setting(length, "epochs", help="(default: 1)")
    flags.add_section(data, "batches")
    flags.add_split(parser, auto=False)


def pipeline(args: argparse.Namespace) -> int:
    """Runs the input side alone, and reports what each compute rank got and how fast."""
    request = flags.request_from(args, Request)
    out = request.model_dir or str(RUNS / "pipeline")
    return start("pipeline", dataclasses.replace(request, model_dir=out), args)


def add_estimate(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("the model, from --model-dir or else --model")
    flags.add_model(model, "none; any TensorFlow checkpoint will do too")
    flags.add_data(model, "where the model's size follows from its data")
    flags.add_setting(model, "preset")
    model.add_argument(
        "--step-ms",
        type=positive_number,
        metavar="MS",
        help="a step without any exchange (default: the median step in the job's result.json)",
    )
    cluster = parser.add_argument_group("the cluster")
    cluster.add_argument(
        "--link",
        type=positive_number,
        metavar="MBITS",
        help="what each rank can receive, in Mb/s (default: 1000)",
    )
    delay = cluster.add_mutually_exclusive_group()
    _add_round_trip(delay, "the round trip between two ranks (default: 1)")
    delay.add_argument(
        "--latency-ms",
        dest="round_trip_ms",
        type=lambda text: 2 * positive_number(text),
        metavar="MS",
        help="the time of an empty message, which is half of --link-delay",
    )
    cluster.add_argument(
        "--ranks",
        type=_rank_counts,
        metavar="N,...",
        help=f"a table for each, from {_FEWEST_RANKS} to {_MOST_RANKS} (default: 8)",
    )
    cluster.add_argument(
        "--ranks-per-host",
        type=whole_number(1),
        metavar="N",
        help="so many ranks share a link, and a hierarchical exchange is weighed too (default: 1)",
    )
    flags.add_setting(
        parser,
        "sync",
        choices=["sgd", "updates"],
        help="updates travel behind the next steps, take sync_every, and suit fewer compressors",
    )
    parser.add_argument(
        "--compressors",
        type=_rows,
        metavar="A,B,...",
        help="topk@0.001 has a ratio of its own (default: all, with a ratio of 0.01)",
    )


def estimate(args: argparse.Namespace) -> int:
    """Predicts which compressors pay for a model, a link and a number of ranks."""
    if args.model_dir is None and args.step_ms is None:
        raise UsageError("Give --step-ms, or the --model-dir of a trained job, which knows it.")
    if any(Row.parse(row).compressor == AUTO for row in args.compressors or ()):
        raise UsageError("auto picks one of the others when a job starts. Name those.")
    # A checkpoint may be named by its index, which is a file.
    request = flags.request_from(args, EstimateRequest, model_dir=args.model_dir)
    args.np = None if find_placement() else 1
    return start("estimate", request, args)


def _rank_counts(text: str) -> List[int]:
    return list(dict.fromkeys(map(whole_number(_FEWEST_RANKS, _MOST_RANKS), text.split(","))))


def _rows(text: str) -> List[str]:
    """Each a name, with a ratio of its own if need be."""
    rows: Dict[str, Row] = {}
    for word in filter(None, map(str.strip, text.split(","))):
        row = Row.parse(word)
        row = row._replace(compressor=values.compressor(row.compressor))
        if rows.setdefault(row.name.lower(), row) != row:
            raise UsageError(f"two would be called {row.name}. Rename a class")
    if not 0 < len(rows) <= MOST_ROWS:
        raise UsageError(f"name 1 to {MOST_ROWS}, as in none,topk,topk@0.001")
    return list(map(str, rows.values()))


def _seeds(text: str) -> Union[int, List[int]]:
    """How many; or with a comma, which."""
    if "," not in text:
        return whole_number(1, MOST_SEEDS)(text)
    listed = list(dict.fromkeys(map(whole_number(0), filter(str.strip, text.split(",")))))
    if not 0 < len(listed) <= MOST_SEEDS:
        raise UsageError(f"list 1 to {MOST_SEEDS} seeds, as in 1,5,7")
    return listed
