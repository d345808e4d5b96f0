"""`train`, from the command line to the files that it leaves."""

import shutil

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.jobs import WAVES_JOB, kill_a_rank, result_in, succeed, train_flags
from tests.ranks import run_cli

PARAMETERS = 1_850_305


def test_the_result_has_real_figures(trained):
    result = trained.result
    assert result["steps"] == 24 and 0 < result["skipped_steps"] < 50
    assert result["dense_bytes_per_step"] == 4 * PARAMETERS
    assert 65 <= result["dense_bytes_per_step"] / result["bytes_per_step"] < 1000
    assert result["received_bytes_per_step"] == pytest.approx(result["bytes_per_step"], rel=0.2)
    assert result["bytes_saved"] == pytest.approx(
        1 - result["received_bytes_per_step"] / (4 * PARAMETERS)
    )
    assert result["step_seconds"] > 0 and 0 <= result["metrics"]["dice_defective"] <= 1
    assert len(result["weights_sha256"]) == 2 and len(set(result["weights_sha256"])) == 1


def test_the_output_is_plain_lines_without_noise(trained):
    assert trained.job.stderr == ""
    output = trained.job.stdout
    assert "step 24/24  loss " in output and "examples/s  bytes saved 9" in output
    assert "computes in float32" in output and "dice_defective" in output


def test_the_report_and_the_summaries_are_written(trained):
    page = (trained.folder / "report.html").read_text()
    assert "data:image/" in page and "<b>parts" not in page
    (events,) = trained.folder.glob("events.*")
    summaries = tf.train.summary_iterator(str(events))
    tags = {value.tag for event in summaries for value in event.summary.value}
    assert {"loss", "loss_scale", "gradient_bytes_sent"} <= tags


def test_a_job_whose_rank_is_killed_ends_and_then_resumes_exactly(calm, tmp_path):
    flags = (*WAVES_JOB, "--model-dir", tmp_path)
    kill_a_rank(flags, tmp_path, rank=1)

    assert "Resuming" in succeed(*flags).stdout
    for key in ("weights_sha256", "steps", "skipped_steps", "dropped_examples", "metrics"):
        assert result_in(tmp_path)[key] == calm[key]


def test_a_finished_job_trains_nothing_and_then_the_remainder_on_other_ranks(calm_folder, tmp_path):
    folder, calm = shutil.copytree(calm_folder, tmp_path / "moved"), result_in(calm_folder)
    again = succeed(*WAVES_JOB, "--model-dir", folder)
    assert "already at step 300" in again.stdout and "examples/s" not in again.stdout
    assert result_in(folder) == calm

    longer = succeed(*WAVES_JOB[:2], "--model-dir", folder, "--steps", 302, "--np", 3)
    assert "step 301/302" in longer.stdout and longer.stderr == ""
    result = result_in(folder)
    assert result["steps"] == 302 and len(result["weights_sha256"]) == 3
    assert len({*result["weights_sha256"], *calm["weights_sha256"]}) == 2


def test_the_main_job_finds_the_defects_and_passes_clean_images(tmp_path):
    """The bounds leave room for other processors, on which one seed takes another course."""
    succeed("--model", "unet", "--compressor", "topk", "--model-dir", tmp_path, timeout=600)
    metrics = result_in(tmp_path)["metrics"]
    assert metrics["dice_defective"] > 0.7
    assert metrics["Confusion_Matrix_FP"] <= 4 and metrics["Confusion_Matrix_FN"] <= 8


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
        (("--communicator", "allreduce"), "communicator 'allgather'"),
    ],
)
def test_what_cannot_work_is_refused_with_one_message(data, tmp_path, flags, message):
    job = run_cli(*train_flags(data, tmp_path / "job", *flags))
    assert job.returncode == 2
    assert len(job.stderr.splitlines()) == 1 and message in job.stderr
    assert not (tmp_path / "job").exists()
