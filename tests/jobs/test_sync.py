"""`--sync` through the command line's own loop."""

import re

import numpy as np
import pytest

from tests.cli.jobs import WAVES, result_in
from tests.jobs.commands import run
from tests.jobs.test_fine_tuning import copy_without_checkpoint

pytestmark = pytest.mark.unoptimized


def kernel_of(rank, checkpoint):
    with np.load(f"{checkpoint}.rank-{rank}.npz") as part:
        place = list(part["names"]).index("variable dense/kernel")
        return part[f"arr_{place}"]


@pytest.mark.ranks(2)
def test_compressed_averaging_resumes_exactly_across_its_change_to_sgd(shared_dir):
    calm, resumed = shared_dir / "calm", shared_dir / "resumed"
    sync = ("--sync", "adaptive", "--set", "sync_every=2", "sync_change_step=8")
    flags = (*WAVES[:2], *sync, "--compressor", "topk", "--steps", 10, "--checkpoint-every", 6)
    run(*flags, "--model-dir", calm)
    copy_without_checkpoint(10, calm, resumed)
    assert not np.array_equal(*(kernel_of(rank, resumed / "model.ckpt-6") for rank in range(2)))
    assert "Resuming" in run(*flags, "--model-dir", resumed)
    assert result_in(resumed)["weights_sha256"] == result_in(calm)["weights_sha256"][:1] * 2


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
