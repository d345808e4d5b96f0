"""Trains one job under several compressors, and writes a table and a report. It resumes."""

import argparse
from pathlib import Path

from gradwire.cli import compressor_lists, job_flags, launcher_flags, train
from gradwire.cli.launcher_flags import whole_number
from gradwire.errors import TrainingError, UsageError
from gradwire.jobs import comparison as comparison_flags
from gradwire.runtime.placement import find_placement

_DEFAULT = "none,fp16,topk,powersgd"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = train.add_job(parser, "one in runs/; it gets a model directory for each compressor")
    job.add_argument(
        "--evaluations",
        type=whole_number(1),
        metavar="N",
        help="how many points each curve has (default: 5)",
    )
    launcher_flags.add_restarts(job_flags.add_split(parser, auto=False))
    train.add_exchange(parser, has_one_compressor=False).add_argument(
        "--compressors",
        type=compressor_lists.parse,
        metavar="A,B,...",
        help=f"topk@0.001 has a ratio of its own (default: the folder's, or {_DEFAULT})",
    )


def run(args: argparse.Namespace) -> int:
    if find_placement():
        raise UsageError("compare starts a job for each compressor. Run it without mpirun or srun.")
    if args.delivery == "replicate":
        raise UsageError("An ensemble exchanges no gradients, so there is nothing to compare.")
    request = job_flags.request_from(args)
    request["model_dir"] = request["model_dir"] or str(train.default_model_dir(request, "compare"))
    request.update(checkpoint_every=None, sweep=None, schedule=None, failed=[])
    saved = comparison_flags.load(Path(request["model_dir"]))
    remembered = saved and comparison_flags.applies(request, saved) and saved["compressors"]
    entries = args.compressors or remembered or compressor_lists.parse(_DEFAULT)
    request.update(compressors=entries, is_default=not (args.compressors or remembered))
    code = 0
    for turn, entry in enumerate(entries):
        code = job_flags.run_job("compare", {**request, "turn": turn}, args.np)
        if code == TrainingError.exit_code:  # That it diverges is a finding, too.
            request["failed"].append(entry.name)
        elif code != 0:
            return code
    if code != 0:
        code = job_flags.run_job("compare", {**request, "turn": None}, args.np)
    return code or (TrainingError.exit_code if request["failed"] else 0)
