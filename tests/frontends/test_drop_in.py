"""GRACE's scripts. They change Horovod in memory, so each has a launch of its own."""

import pytest

from tests.ranks import CHECKOUT, run_cli


@pytest.mark.parametrize("first, size", [("horovod", 2), ("grace_dl", 1)])
def test_a_script_for_grace_runs_unchanged(first, size):
    script = ("-m", "tests.frontends.grace_script", first)
    job = run_cli("launch", "--np", size, *script, cwd=CHECKOUT, timeout=90)
    assert job.returncode == 0 and job.stdout.count("all is well") == size, job.stderr


def test_doctor_reports_a_competing_package(tmp_path):
    rival = tmp_path / "grace_dl"
    (rival / "tensorflow").mkdir(parents=True)
    (rival / "tensorflow" / "__init__.py").write_text("class Compressor: pass\n")
    job = run_cli("doctor", "--np", 1, env={"PYTHONPATH": tmp_path})
    assert job.returncode == 0, job.stderr
    assert f"a competing copy is in {rival.resolve()}, and" in job.stdout
