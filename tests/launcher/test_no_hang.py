"""A failure on any rank ends all ranks within 30 seconds, names its cause, and leaves nothing."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.processes import is_running, wait_until
from tests.ranks import finish, launch, start_cli

JOB = Path(__file__).with_name("faulty_job.py")
PROMISED_SECONDS = 30

# The exit code, and what the last line says.
OUTCOMES = {
    "raise": (1, "ValueError: the first cause"),
    "raise_beside_thread": (1, "ValueError: the first cause"),
    "exit_3": (3, "exited with code 3"),
    "kill": (137, "killed by SIGKILL"),
    "kill_agent": (1, "from outside the job"),
    "segfault": (139, "killed by SIGSEGV"),
    "leave": (1, "left early"),
    "vanish": (1, "left early"),
    "leave_before_init": (1, "left early"),
}

# Horovod takes seconds to import, so it runs the cases in which its echo could take the blame.
CASES = [
    *[("mpi4py", fault, 3) for fault in ("raise_beside_thread", "exit_3", "kill", "segfault")],
    ("mpi4py", "raise_beside_thread", 1),
    ("mpi4py", "kill", 1),
    ("mpi4py", "kill_agent", 2),
    ("mpi4py", "vanish", 3),
    ("mpi4py", "leave_before_init", 2),
    ("horovod", "raise", 2),
    ("horovod", "exit_3", 2),
    ("horovod", "leave", 2),
]


def assert_no_process_left(folder, ranks):
    lists = list(folder.glob("*.pids"))
    assert len(lists) == ranks
    pids = [int(pid) for path in lists for pid in path.read_text().split()]
    wait_until(lambda: not any(map(is_running, pids)), PROMISED_SECONDS)


@pytest.mark.parametrize("engine, fault, ranks", CASES)
def test_a_fault_ends_the_job_and_is_named(engine, fault, ranks, tmp_path):
    result = launch(JOB, ranks, engine, fault, tmp_path, timeout=90)
    ended = time.time()

    exit_code, cause = OUTCOMES[fault]
    last_line = result.stderr.splitlines()[-1]
    assert result.returncode == exit_code, result.stderr
    assert f"on rank {ranks - 1}:" in last_line and cause in last_line
    assert "has been shut down" not in result.stderr
    assert ended - (tmp_path / "fault").stat().st_mtime < PROMISED_SECONDS
    assert_no_process_left(tmp_path, ranks)
    if "raise" in fault:
        assert result.stderr.count("Traceback") == 1 and "runpy" not in result.stderr


@pytest.mark.parametrize("ranks", [1, 3])
def test_an_error_of_ours_on_every_rank_is_one_message(ranks, tmp_path):
    result = launch(JOB, ranks, "mpi4py", "data_error", tmp_path, timeout=60)

    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert message.endswith("masks/7.png: the file is cut short")


def start_healthy_job(ranks, folder):
    flags = "--np", ranks, "--stop-timeout", 2
    job = start_cli("launch", *flags, JOB, "mpi4py", "none", folder, start_new_session=True)
    assert job.stdout.readline() == "running\n"
    return job


@pytest.mark.parametrize("ranks", [1, 3])
def test_ctrl_c_ends_the_job(ranks, tmp_path):
    job = start_healthy_job(ranks, tmp_path)
    os.killpg(job.pid, signal.SIGINT)  # As a terminal does.
    result = finish(job, PROMISED_SECONDS)

    assert result.returncode == 130
    assert result.stderr == "gradwire: interrupted by SIGINT; all ranks have ended.\n"
    assert_no_process_left(tmp_path, ranks)


def test_sigterm_ends_even_a_rank_that_ignores_it(tmp_path):
    job = start_healthy_job(2, tmp_path)
    job.terminate()

    assert finish(job, PROMISED_SECONDS).returncode == 143
    assert_no_process_left(tmp_path, 2)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_killed_launcher_leaves_no_process(ranks, tmp_path):
    job = start_healthy_job(ranks, tmp_path)
    job.kill()

    assert finish(job, PROMISED_SECONDS).returncode == -signal.SIGKILL
    assert_no_process_left(tmp_path, ranks)
