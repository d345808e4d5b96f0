"""`--sync` through the command line's own loop."""

import re

import pytest

from tests.cli.jobs import WAVES, result_in
from tests.jobs.commands import run

pytestmark = pytest.mark.unoptimized


@pytest.mark.ranks(2)
def test_compressed_averaging_resumes_exactly_across_its_change_to_sgd(shared_dir):
    def train(folder, steps):
        sync = ("--sync", "adaptive", "--set", "sync_every=2", "sync_change_step=8")
        run(
            *WAVES[:2],
            *sync,
            "--compressor",
            "topk",
            "--model-dir",
            shared_dir / folder,
            "--steps",
            steps,
        )
        return result_in(shared_dir / folder)["weights_sha256"]

    assert len(set(train("resumed", 6))) == 2
    calm = train("calm", 10)
    assert train("resumed", 10) == calm and len(set(calm)) == 1


@pytest.mark.ranks(2)
def test_pair_averaging_is_saved_and_scored_on_the_way(shared_dir):
    output = run(
        *WAVES[:2], "--sync", "pair", "--model-dir", shared_dir, "--steps", 40, "--evaluations", 2
    )
    result = result_in(shared_dir)
    assert result["steps"] == 40 and len(set(result["weights_sha256"])) == 2
    assert re.search(r"  accuracy [01]\.", output)


@pytest.mark.ranks(1)
def test_a_run_that_exchanges_nothing_reports_that(shared_dir):
    output = run(*WAVES[:2], "--sync", "pair", "--steps", 2, "--model-dir", shared_dir)
    assert "Payload per step  0 B of " in output
