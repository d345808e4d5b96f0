"""Starts leaving_job.py, and finds the processes of a job."""

from pathlib import Path

import psutil

from tests.processes import is_running, wait_until
from tests.ranks import start_cli

LEAVING_JOB = Path(__file__).with_name("leaving_job.py")
LIMIT_SECONDS = 60


def start_plan(folder, plan, *flags, **options):
    return start_cli("launch", *flags, LEAVING_JOB, folder, *plan.split(), **options)


def await_start(job):
    """Returns the job's processes once its ranks are ready: mpirun first, then the agents."""
    line = job.stdout.readline()
    assert line.startswith("start"), job.stderr.read()
    (mpirun,) = psutil.Process(job.pid).children()
    agents = mpirun.children()
    return [mpirun, *agents, *(rank for agent in agents for rank in agent.children())]


def assert_gone(processes):
    wait_until(lambda: not any(is_running(each.pid) for each in processes))
