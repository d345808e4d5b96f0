"""`compare`, and with it `--evaluations` and `--compressor auto`."""

import csv
import json
import signal

import pytest

from tests.cli.jobs import ONE_THREAD, WAVES, result_in, succeed
from tests.processes import wait_until
from tests.ranks import finish, run_cli, start_cli


def table_in(folder):
    with (folder / "compare.csv").open() as handle:
        return {row["compressor"]: row for row in csv.DictReader(handle)}


def test_an_interrupted_comparison_goes_on_and_each_run_is_the_plain_job(calm, tmp_path):
    flags = ("compare", "--model-dir", tmp_path, "--evaluations", 3)
    flags += ("--compressors", "auto,topk@0.01")
    flags, job = (*flags, *WAVES[:2]), WAVES[2:]
    process = start_cli(*flags, *job, env=ONE_THREAD)
    wait_until(lambda: list(tmp_path.glob("topk@0.01/model.ckpt-100.ranks.json")), 180)
    process.send_signal(signal.SIGINT)
    first = finish(process)
    assert first.returncode == 130 and "auto chose" in first.stdout
    assert [row["state"] for row in table_in(tmp_path).values()] == ["finished", "unfinished"]
    chosen = json.loads((tmp_path / "auto" / "settings.json").read_text())
    assert chosen["grace"]["compressor"] != "auto" and chosen["auto_reason"] in first.stdout

    other = run_cli(*flags, "--np", 1)
    assert other.returncode == 2
    assert "run on 2 rank(s) of 1 host(s), not 1 rank(s)" in other.stderr
    other = run_cli(*flags, "--set", "learning_rate=0.5")
    assert other.returncode == 2 and "run without --set learning_rate" in other.stderr

    other = run_cli("train", "--np", 1, "--model-dir", tmp_path)
    assert other.returncode == 2 and "holds a comparison" in other.stderr

    second = succeed(*flags).stdout
    assert "auto is finished" in second and "Resuming" in second and "auto chose" not in second
    result, row = result_in(tmp_path / "topk@0.01"), table_in(tmp_path)["topk@0.01"]
    assert result["weights_sha256"] == calm["weights_sha256"]
    assert float(row["accuracy"]) == calm["metrics"]["accuracy"]
    wanted = 300 * calm["received_bytes_per_step"]
    assert int(row["received_bytes"]) == pytest.approx(wanted, abs=300)
    assert float(row["training_seconds"]) > 150 * result["step_seconds"]
    assert (tmp_path / "report.html").read_text().count("<circle") == 3 * 2 * 3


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
        (("--communicator", "alltoall", "--np", 1), "For powersgd: "),
    ],
)
def test_what_cannot_work_is_refused_before_any_run(flags, message, tmp_path):
    job = run_cli("compare", "--model-dir", tmp_path / "out", *flags)
    assert job.returncode == 2 and message in job.stderr
    assert not (tmp_path / "out").exists()
