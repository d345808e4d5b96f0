"""Hands a request to the ranks, once what can be refused without them has been."""

import argparse
import os
from pathlib import Path
from typing import Optional

from gradwire.cli.flags import job_options
from gradwire.jobs.request import AUTO, Request
from gradwire.launcher import run_ranks
from gradwire.launcher.network import is_this_host
from gradwire.runtime.placement import find_placement
from gradwire.stack import run_in_stack

RUNS = Path("runs")

_PROGRAM = ("-m", "gradwire.jobs.__main__")


def start(
    command: str, request: Request, args: argparse.Namespace, checks_names: bool = True
) -> int:
    options, ranks = job_options(args), args.np
    # A model that numbers the words of a set would otherwise number them anew on each rank.
    os.environ.setdefault("PYTHONHASHSEED", "0")
    if find_placement() is None:
        if hasattr(args, "pipeline") and request.layout.preprocessors != AUTO:
            request.layout.split(max(1, options.count_ranks(ranks)))
        allocation = options.allocation()
        hosts = allocation.hosts if allocation else options.hosts
        first_host: Optional[str] = hosts[0].address if hosts else None
        sees_folder = not first_host or is_this_host(first_host) or Path(request.model_dir).exists()
        if checks_names and sees_folder and _has_names_that_need_the_stack(request):
            check = [*_PROGRAM, "--check", command, request.to_json()]
            code = run_in_stack(check, requirements=options.requirements)
            if code != 0:
                return code
    return run_ranks([*_PROGRAM, command, request.to_json()], ranks, options)


def _has_names_that_need_the_stack(request: Request) -> bool:
    job = request.job
    return bool(job.set or job.preset or job.code or getattr(request, "swept", None))
