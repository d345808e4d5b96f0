"""The settings that `--sweep` gives an ensemble's members."""

from pathlib import Path

import pytest

from gradwire.errors import UsageError
from gradwire.jobs.ensemble import Ensemble
from gradwire.jobs.job import Job
from tests.jobs.commands import spec_of


def test_swept_compressors_share_the_ratio_and_are_all_named():
    shared = spec_of(model="mnist", compressor="topk", ratio=0.05)
    job = Job.of(shared, Path("model"), Ensemble(3, "compressor", ["none", "topk", "randomk"]))
    assert job.describe_compression() == "no compression / topk at 0.05 / randomk at 0.05"
    seeded = Job.of(shared, Path("model"), Ensemble(3))
    assert seeded.describe_compression() == "topk at 0.05"


@pytest.mark.parametrize(
    ("key", "message"),
    [("learning_rate", "--sweep learning_rate=x: the value"), ("rate", "--sweep rate: this job")],
)
def test_a_bad_sweep_is_refused_under_its_own_name(key, message):
    with pytest.raises(UsageError, match=message):
        Ensemble(2, key, ["0.1", "x"]).check(spec_of(model="mnist"))


def test_an_ensemble_has_no_models_to_average():
    with pytest.raises(UsageError, match="--sync averaging keeps the ranks of one model"):
        Ensemble(2).check(spec_of(model="mnist", sync="averaging"))
