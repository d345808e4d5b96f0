"""What a test on ranks says when it fails."""

import json

from tests.ranks import CHECKOUT, run_cli


def wrong_on_rank_one():
    from mpi4py import MPI

    total = 40 + MPI.COMM_WORLD.rank
    assert total == 40


def test_a_failed_assert_on_a_rank_ends_the_job_and_shows_its_values(tmp_path):
    case = {"module": __name__, "name": "wrong_on_rank_one", "params": "{}"}
    (tmp_path / "cases.json").write_text(json.dumps([case]))
    job = run_cli("launch", "--np", 2, "-m", "tests.rank_worker", tmp_path, cwd=CHECKOUT)
    assert job.returncode != 0 and not (tmp_path / "0.passed-1").exists()
    assert "wrong_on_rank_one failed: AssertionError: assert 41 == 40" in job.stderr
