"""`pipeline`, `tune`, and `train` with preprocessing ranks or an ensemble."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from tests.cli.jobs import WAVES_JOB, kill_a_rank, result_in, succeed
from tests.ranks import run_cli

CLASSIFIER = ("--model", "allcnn", "--batch-size", 3, "--set", "image_size=8", "width=0.05")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """23 training files, one of them garbage."""
    root, random = tmp_path_factory.mktemp("photos"), np.random.RandomState(0)
    for split, count in (("train", 23), ("val", 7)):
        for number in range(count):
            folder = root / split / "ab"[number % 2]
            folder.mkdir(parents=True, exist_ok=True)
            pixels = random.randint(128, size=(20 + number, 30, 3)) + 128 * (number % 2)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg")
    (root / "train" / "a" / "4.jpg").write_bytes(b"garbage")
    return root


def test_the_stream_is_the_same_with_preprocessors_and_a_bad_record_is_counted(photos, tmp_path):
    def run(name, *flags):
        common = ("--data", photos, "--on-bad-record", "skip", "--batch-size", 5, "--epochs", 2)
        job = succeed("pipeline", *common, "--model-dir", tmp_path / name, *flags)
        assert "4.jpg" in job.stderr
        return result_in(tmp_path / name)

    local, shared = run("local"), run("shared", "--np", 3, "--preprocessors", 1)
    assert sum(local["delivered"]) == 2 * 22 and local["skipped_records"] == 1
    assert len(set(local["stream_sha256"])) == 2 and local["examples_per_second"] > 0
    for key in ("delivered", "stream_sha256", "skipped_records"):
        assert shared[key] == local[key]


def test_a_bad_record_on_a_preprocessor_ends_the_job_with_one_message(photos, tmp_path):
    job = run_cli("pipeline", "--data", photos, "--preprocessors", 1, "--model-dir", tmp_path)
    assert job.returncode == 2 and not (tmp_path / "result.json").exists()
    assert len(job.stderr.splitlines()) == 1 and "4.jpg: is not an image" in job.stderr


def test_a_job_whose_preprocessor_is_killed_resumes_to_the_weights_of_a_local_one(calm, tmp_path):
    flags = (*WAVES_JOB, "--model-dir", tmp_path, "--np", 3, "--preprocessors", 1)
    kill_a_rank(flags, tmp_path, rank=2)

    resumed = succeed(*flags, "--pipeline", "multi_bcast")
    assert "Resuming" in resumed.stdout and "Waited for input" in resumed.stdout
    assert all("was cut off while it was written" in line for line in resumed.stderr.splitlines())
    for key in ("weights_sha256", "steps", "skipped_steps", "dropped_examples", "metrics"):
        assert result_in(tmp_path)[key] == calm[key]


def test_an_ensemble_resumes_and_votes(photos, tmp_path):
    flags = (*CLASSIFIER, "--data", photos, "--on-bad-record", "skip", "--compressor", "topk")
    ensemble, alone = tmp_path / "ensemble", tmp_path / "alone"
    sweep = ("--sweep", "learning_rate=0.001,0.02")
    succeed(*flags, *sweep, "--steps", 4, "--model-dir", ensemble)
    job = succeed("--model-dir", ensemble, "--steps", 10, "--np", 3, "--preprocessors", 1)
    assert "accuracy of the vote" in job.stdout and "Member 1, learning_rate=0.02" in job.stdout
    result = result_in(ensemble)
    assert [member["steps"] for member in result["members"]] == [10, 10]
    assert len(set(result["weights_sha256"])) == 2 and result["skipped_records"] == 1

    # A member is the job that one rank would have trained by itself, without a stop.
    succeed(*flags, "--set", "learning_rate=0.02", "--steps", 10, "--np", 1, "--model-dir", alone)
    assert result_in(alone)["weights_sha256"] == result["weights_sha256"][1:]
    assert result_in(alone)["metrics"] == result["members"][1]["metrics"]

    succeed("predict", "--model-dir", ensemble, "--data", photos / "val", "--np", 1)
    with (ensemble / "predictions" / "predictions.csv").open() as table:
        right = [row["file"][0] == row["class"] for row in csv.DictReader(table)]
    assert np.mean(right) == pytest.approx(result["metrics"]["accuracy"])

    refused = run_cli("--model-dir", ensemble, "--np", 1, "--sweep", "learning_rate=1")
    assert refused.returncode == 2 and "holds an ensemble of 2" in refused.stderr


def test_tune_prints_a_command_and_marks_a_plan(photos, tmp_path):
    flags = (*CLASSIFIER, "--data", photos, "--on-bad-record", "skip", "--seconds", 0.1)
    job = succeed("tune", *flags, "--plan-for", 6, "--link", 100, "--model-dir", tmp_path)
    findings = json.loads((tmp_path / "tune.json").read_text())
    assert findings["is_prediction"] and len(findings["splits"]) == 1 + 4 * 11
    assert not any(one["measured"] for one in findings["splits"])
    assert (
        "This is a prediction" in job.stdout and "100 Mb/s" in (tmp_path / "tune.html").read_text()
    )
    command = job.stdout.splitlines()[-1]
    assert (
        "--model allcnn" in command
        and f"--np 6 --pipeline {findings['best']['arrangement']}" in command
    )


def test_auto_keeps_its_choice_on_resume(tmp_path):
    saved = {"ranks": 2, "arrangement": "single_bcast", "preprocessors": 1}
    flags = (*CLASSIFIER, "generated_held_out=4", "--model-dir", tmp_path)
    succeed(*flags, "--steps", 1, "--np", 1)
    (tmp_path / "tune.json").write_text(json.dumps({"version": 1, "best": saved, "splits": []}))
    job = succeed(*flags, "--steps", 2, "--preprocessors", "auto")
    assert "Measuring" not in job.stdout and result_in(tmp_path)["pipeline"] == "single_bcast"


@pytest.mark.parametrize(
    "flags, message",
    [
        (("--preprocessors", 2), "--np 3, or --also-compute"),
        (("--pipeline", "local", "--preprocessors", 1), "--pipeline scatter"),
        (("--sweep", "learning_rate"), "is not like"),
        (("--data", "/no/such/*.tfrecord"), "the pattern matches no file"),
    ],
)
def test_what_cannot_work_is_refused_with_one_message(tmp_path, flags, message):
    job = run_cli("--model", "mnist", "--model-dir", tmp_path / "job", *flags)
    assert job.returncode == 2
    assert len(job.stderr.splitlines()) == 1 and message in job.stderr
    assert not (tmp_path / "job").exists()
