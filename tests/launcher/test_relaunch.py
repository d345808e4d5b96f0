"""The launcher starts a job again after a failure, or at the size that its ranks ask for."""

import pytest

from gradwire.runtime import leaving
from tests.launcher.jobs import LIMIT_SECONDS, assert_gone, await_start, start_plan
from tests.ranks import finish, run_cli

FOREIGN_JOB = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": 0, "SIZE": 2, "LOCAL_RANK": 0, "LOCAL_SIZE": 2}.items()
}


def test_restarts_keep_the_size_and_resizes_use_none_up(tmp_path):
    plan = "die_early resize=3 raise resize=1 SIGKILL end"
    result = finish(start_plan(tmp_path, plan, "--max-restarts", 2), LIMIT_SECONDS)

    starts = ["start 2 None", "start 3 after-1", "start 3 after-1", "start 1 after-3"]
    assert (result.returncode, result.stdout.splitlines()) == (137, starts)
    first, second, last = result.stderr.splitlines()
    assert first.startswith("gradwire: restart 1 of 2, after an error on rank 1: killed by SIGKILL")
    assert second == "gradwire: restart 2 of 2, after an error on rank 2: ValueError: by chance"
    assert last.startswith("gradwire: error on rank 0: killed by SIGKILL")


def test_a_killed_mpirun_or_agent_is_a_reason_to_restart(tmp_path):
    job = start_plan(tmp_path, "wait wait end", "--max-restarts", 2)
    processes = []
    for victim in (0, 1):
        family = await_start(job)
        family[victim].kill()
        processes += family
    result = finish(job, LIMIT_SECONDS)

    assert (result.returncode, result.stderr.count("gradwire: restart")) == (0, 2)
    assert_gone(processes)


@pytest.mark.parametrize(
    "word, code, cause",
    [
        ("bad_data", 2, "cut short"),
        ("diverge", 1, "the loss is NaN"),
        ("full_disk", 1, "No space left"),
        ("disagree", 1, "rank 0 asked for 1, rank 1 asked for 2"),
    ],
)
def test_what_would_only_repeat_ends_the_job(word, code, cause, tmp_path):
    result = finish(start_plan(tmp_path, f"{word} end", "--max-restarts", 1), LIMIT_SECONDS)

    assert (result.returncode, result.stdout.count("start")) == (code, 1)
    assert cause in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("flag, value", [("--max-restarts", 1), ("--hosts", "localhost:2")])
def test_a_foreign_job_cannot_be_restarted_or_moved(flag, value):
    result = run_cli("launch", flag, value, "-m", "this", env=FOREIGN_JOB)

    assert result.returncode == 2 and f"leave {flag} out" in result.stderr


def test_only_the_launchers_own_ranks_can_resize(monkeypatch):
    monkeypatch.setenv(leaving.MOST_RANKS, "4")

    assert leaving.most_ranks() is None
