"""Runs a command line in the ranks that the tests share, which saves starting new ones."""

import contextlib
import io
import os
from pathlib import Path
from unittest import mock

from gradwire.cc_ops.kernel_choice import use_kernels
from gradwire.cli import main, start, training
from gradwire.collectives import roles
from gradwire.jobs import __main__ as worker
from gradwire.jobs.request import JobFlags
from gradwire.jobs.spec import resolve
from gradwire.pipelines.transport import distributor
from gradwire.training import held_out
from tests.graph_helpers import from_all_ranks


def run(*words, output=None, rehearses=False):
    """Every rank calls it. Returns what rank 0 has printed, once all have ended.

    A real job `rehearses` its evaluation before it trains, which only finds mistakes sooner.
    """

    def in_these_ranks(program, ranks, options):
        worker.run(*program[2:])
        distributor.close_all()  # As the end of a real job does.
        from_all_ranks(None)
        roles.release()
        return 0

    with contextlib.ExitStack() as stack:
        output = stack.enter_context(contextlib.redirect_stdout(output or io.StringIO()))
        stack.enter_context(mock.patch.object(start, "run_ranks", in_these_ranks))
        stack.enter_context(mock.patch.object(training, "find_placement", lambda: None))
        if not rehearses:
            stack.enter_context(mock.patch.object(held_out, "rehearse", lambda task: None))
        stack.callback(use_kernels, "stock")  # Or the next test would inherit the job's.
        assert main._run(list(map(str, words))) == 0
    return from_all_ranks(output.getvalue())[0]


def spec_of(saved=None, **flags):
    return resolve(JobFlags(**flags), saved)


@contextlib.contextmanager
def working_in(folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
