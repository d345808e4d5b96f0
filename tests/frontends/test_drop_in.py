"""GRACE's scripts. They change Horovod in memory, so each has a launch of its own."""

import pytest

from tests.ranks import CHECKOUT, run_cli


@pytest.mark.parametrize("first, size", [("horovod", 3), ("grace_dl", 1)])
def test_a_script_for_grace_runs_unchanged(first, size):
    script = ("-m", "tests.frontends.grace_script", first)
    job = run_cli("launch", "--np", size, *script, cwd=CHECKOUT, timeout=90)
    assert job.returncode == 0 and job.stdout.count("all is well") == size, job.stderr
