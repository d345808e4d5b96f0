"""The limit on real launches, in a run of pytest of its own."""

import re
import sys

from tests.launches import AGENT_VARIABLE
from tests.ranks import CHECKOUT, run_cli

TWO_LAUNCHES = """
from tests.ranks import run_cli

def test_it():
    for ranks in (1, 2):
        assert run_cli("launch", "--np", ranks, "-m", "this").returncode == 0
"""


def test_a_run_whose_tests_pass_fails_if_they_start_too_many_jobs(tmp_path):
    (tmp_path / "test_two.py").write_text(TWO_LAUNCHES)
    options = ("-p", "tests.launches", "--most-launches", 1, "--basetemp", tmp_path / "temp")
    pytest = {"python": (sys.executable, "-m"), "program": "pytest", "cwd": CHECKOUT}
    run = run_cli(tmp_path, *options, env={AGENT_VARIABLE: None}, **pytest)

    assert run.returncode == 1 and " 1 passed" in run.stdout, run.stdout + run.stderr
    assert "FAILED: 2 real launches, of at most 1" in run.stdout
    assert re.search(r"^ +2 .*test_two.py$", run.stdout, re.MULTILINE)
