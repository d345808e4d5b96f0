"""SIGTERM, however a scheduler sends it, leaves ranks the time to save."""

import os
import signal

import pytest

from tests.launcher.jobs import LIMIT_SECONDS, assert_gone, await_start, start_plan
from tests.ranks import finish

SENDERS = {
    "launcher": lambda job, family: job.terminate(),
    "group": lambda job, family: os.killpg(job.pid, signal.SIGTERM),
    "everyone": lambda job, family: [each.terminate() for each in [*family, job]],
    "mpirun": lambda job, family: family[0].terminate(),
    "rank": lambda job, family: family[-1].terminate(),
}


# mpirun, once it hears of SIGTERM, kills ranks within 2 s.
@pytest.mark.parametrize(
    "target, seconds",
    [("launcher", 0), ("group", 0), ("everyone", 3.5), ("mpirun", 0), ("rank", 0)],
)
def test_the_ranks_save_and_the_job_is_not_restarted(target, seconds, tmp_path):
    job = start_plan(tmp_path, f"save={seconds} end", "--max-restarts", 1, start_new_session=True)
    family = await_start(job)
    SENDERS[target](job, family)
    result = finish(job, LIMIT_SECONDS)

    assert (result.returncode, result.stdout) == (143, "")
    assert result.stderr == "gradwire: stopped by SIGTERM; step 7 is saved.\n"
    assert_gone(family)


@pytest.mark.parametrize(
    "plan, timeout, reason",
    [
        ("save=120", 0.5, "the ranks did not stop within 0.5 s (--stop-timeout)."),
        ("fail_to_save", 600, "rank 1 failed: ValueError: by chance"),
    ],
)
def test_a_job_that_saves_nothing_says_why(plan, timeout, reason, tmp_path):
    job = start_plan(tmp_path, plan, "--stop-timeout", timeout, "--max-restarts", 1)
    family = await_start(job)
    job.terminate()
    result = finish(job, LIMIT_SECONDS)

    assert result.returncode == 143
    assert result.stderr == f"gradwire: interrupted by SIGTERM; nothing was saved, as {reason}\n"
    assert_gone(family)
