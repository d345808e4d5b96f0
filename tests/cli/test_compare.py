"""`compare`, and with it `--evaluations` and `--compressor auto`."""

import csv

import pytest

from gradwire.errors import UsageError
from tests.cli.jobs import WAVES
from tests.jobs.commands import run
from tests.ranks import run_cli


def table_in(folder):
    with (folder / "compare.csv").open() as handle:
        return {row["compressor"]: row for row in csv.DictReader(handle)}


def test_a_run_that_diverges_is_listed_as_failed(tmp_path):
    flags = ("compare", *WAVES[:2], "--model-dir", tmp_path, "--np", 1)
    job = run_cli(*flags, "--compressors", "fp16", "--set", "learning_rate=1e30")
    assert job.returncode == 1 and "fp16 (failed)" in job.stdout, job.stderr
    assert table_in(tmp_path)["fp16"]["state"] == "failed"


@pytest.mark.parametrize(
    "flags, message",
    [
        (("--compressors", "none,topq"), "'topq' is unknown. Did you mean topk"),
        (("--compressors", "topk@2"), "above 0 and at most 1"),
        (("--compressors", ","), "name 1 to 32"),
        (("--delivery", "replicate"), "nothing to compare"),
    ],
)
def test_what_cannot_work_is_refused_before_any_run(flags, message, tmp_path):
    job = run_cli("compare", "--model-dir", tmp_path / "out", *flags)
    assert job.returncode == 2 and message in job.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.ranks(1)
def test_a_row_that_cannot_work_is_refused_before_any_run(shared_dir):
    with pytest.raises(UsageError, match="For powersgd: "):
        run("compare", "--model-dir", shared_dir / "out", "--communicator", "alltoall")
    assert not (shared_dir / "out").exists()
