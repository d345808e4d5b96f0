"""`train`, from the command line to the files that it leaves."""

import shutil

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.jobs import WAVES_JOB, result_in, train_flags
from tests.jobs.commands import run
from tests.jobs.test_fine_tuning import on_first
from tests.ranks import run_cli

PARAMETERS = 1_850_305


def tags_in(folder):
    (events,) = folder.glob("events.*")
    summaries = tf.train.summary_iterator(str(events))
    return {value.tag for event in summaries for value in event.summary.value}


def test_the_result_has_real_figures(trained):
    result = trained.result
    assert result["steps"] == 24
    assert result["dense_bytes_per_step"] == 4 * PARAMETERS
    assert 65 <= result["dense_bytes_per_step"] / result["bytes_per_step"] < 1000
    assert result["received_bytes_per_step"] == pytest.approx(result["bytes_per_step"], rel=0.2)
    assert result["bytes_saved"] == pytest.approx(
        1 - result["received_bytes_per_step"] / (4 * PARAMETERS)
    )
    assert result["step_seconds"] > 0
    assert len(result["weights_sha256"]) == 2 and len(set(result["weights_sha256"])) == 1


def test_the_output_is_plain_lines_without_noise(trained):
    assert trained.job.stderr == ""
    output = trained.job.stdout
    assert "step 24/24  loss " in output and "examples/s  bytes saved 9" in output
    assert "dice_defective" in output


def test_the_report_and_the_summaries_are_written(trained):
    page = (trained.folder / "report.html").read_text()
    assert "data:image/" in page and "<b>parts" not in page
    assert {"loss", "gradient_bytes_sent"} <= tags_in(trained.folder)


def test_fp16_records_its_scale_and_says_how_it_computes(calm):
    assert "loss_scale" in tags_in(calm.folder)
    assert "fp16 turns loss scaling on" in calm.job.stdout and calm.job.stderr == ""


def test_a_job_that_diverges_ends_with_one_message(tmp_path):
    job = run_cli(*WAVES_JOB[:2], "--model-dir", tmp_path, "--set", "learning_rate=1e30")
    assert job.returncode == 1
    assert len(job.stderr.splitlines()) == 1 and "the loss of rank" in job.stderr
    assert not list(tmp_path.glob("model.ckpt*"))


@pytest.mark.parametrize(
    "flags, message",
    [
        (("--steps", "-1"), "--steps: '-1' is not a whole number"),
        (("--loss-scale", "big"), "not dynamic, none or a number"),
        (("--set", "learning_rate"), "KEY=VALUE"),
        (("--data", "/no/such/folder"), "/no/such/folder: no such file"),
    ],
)
def test_what_cannot_work_is_refused_with_one_message(data, tmp_path, flags, message):
    job = run_cli(*train_flags(data, tmp_path / "job", *flags))
    assert job.returncode == 2
    assert len(job.stderr.splitlines()) == 1 and message in job.stderr
    assert not (tmp_path / "job").exists()


@pytest.mark.ranks(3)
@pytest.mark.unoptimized
def test_a_finished_job_trains_nothing_and_then_the_remainder_on_other_ranks(shared_dir):
    first, moved = shared_dir / "first", shared_dir / "moved"
    on_two_ranks = (*WAVES_JOB[:2], "--compressor", "topk", "--steps", 4, "--preprocessors", 1)
    run(*on_two_ranks, "--model-dir", first)
    on_first(lambda: shutil.copytree(first, moved))
    again = run(*on_two_ranks, "--model-dir", moved)
    assert "already at step 4" in again and "examples/s" not in again
    assert result_in(moved) == result_in(first)

    assert "step 5/6" in run(*WAVES_JOB[:2], "--model-dir", moved, "--steps", 6)
    result = result_in(moved)
    assert result["steps"] == 6 and len(result["weights_sha256"]) == 3
    assert len({*result["weights_sha256"], *result_in(first)["weights_sha256"]}) == 2
