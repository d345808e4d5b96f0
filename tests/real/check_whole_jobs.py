"""`python run.py test tests/real/check_whole_jobs.py`: jobs that take too long for the suite."""

import csv
import json
import os
import re
import signal
import subprocess

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim
from tf_slim.nets import inception

from gradwire.errors import UsageError
from gradwire.launcher.namespaces import NamespacesUnavailableError, linked_hosts
from tests.cli.jobs import ONE_THREAD, WAVES, WAVES_JOB, result_in, succeed, train_flags, write_data
from tests.cli.test_compare import table_in
from tests.cli.test_own_model import OWN_JOB, install, succeed_quietly
from tests.estimators.encoders import write_encoder
from tests.jobs import test_auto_preset, test_estimators, test_job_folders
from tests.jobs.commands import run
from tests.jobs.test_fine_tuning import on_first, saved_in
from tests.pipelines import annotated_sets as sets
from tests.processes import wait_until
from tests.ranks import finish, run_cli, start_cli


def test_the_main_job_finds_the_defects_and_passes_clean_images(tmp_path):
    """The bounds leave room for other processors, on which one seed takes another course."""
    succeed("--model", "unet", "--compressor", "topk", "--model-dir", tmp_path, timeout=600)
    metrics = result_in(tmp_path)["metrics"]
    assert metrics["dice_defective"] > 0.7
    assert metrics["Confusion_Matrix_FP"] <= 4 and metrics["Confusion_Matrix_FN"] <= 8


def test_three_ranks_evaluate_a_unet_to_the_figures_of_two(tmp_path):
    job, scores = tmp_path / "job", tmp_path / "scores"
    succeed(*train_flags(write_data(tmp_path / "data"), job, "--steps", 24))
    succeed("evaluate", "--model-dir", job, "--np", 3, "--out", scores)
    assert result_in(scores) == result_in(job)


def test_a_users_model_gets_the_whole_installed_tool(tmp_path):
    installed = install(tmp_path)
    home, length = installed["cwd"], ("--steps", 210, "--evaluations", 3)
    compressors = ("--compressors", "topk,block_sign.py:BlockSign")
    succeed_quietly(
        "compare", *OWN_JOB, *length, *compressors, "--model-dir", "compared", **installed
    )
    with (home / "compared/compare.csv").open() as table:
        accuracies = {row["compressor"]: float(row["accuracy"]) for row in csv.DictReader(table)}
    # Always guessing a space is right for about a sixth of English.
    assert list(accuracies) == ["topk", "BlockSign"] and min(accuracies.values()) > 0.22
    calm = result_in(home / "compared/topk")

    flags = (*OWN_JOB, *length, "--compressor", "topk", "--model-dir", "job")
    victim = start_cli(*flags, **installed)
    wait_until(lambda: (home / "job/model.ckpt-70.ranks.json").exists(), 120)
    victim.kill()
    assert "Results" not in finish(victim).stdout
    assert "Resuming" in run_cli(*flags, **installed).stdout
    assert result_in(home / "job")["weights_sha256"] == calm["weights_sha256"]
    runs = json.loads((home / "job/runs.json").read_text())["runs"]
    assert [each.get("ending") for each in runs] == [None, "finished"]

    trained = ("--model", "next_character", "--model-dir", "job")
    for ranks in (1, 3):
        succeed_quietly("evaluate", *trained, "--np", ranks, "--out", ranks, **installed)
        assert result_in(home / str(ranks))["metrics"] == calm["metrics"]
    succeed_quietly("export", *trained, **installed)
    assert (home / "job/export/saved_model.pb").exists()


def test_an_interrupted_comparison_goes_on_and_each_run_is_the_plain_job(tmp_path_factory):
    calm_folder, tmp_path = tmp_path_factory.mktemp("calm"), tmp_path_factory.mktemp("compared")
    succeed(*WAVES_JOB, "--model-dir", calm_folder)
    calm = result_in(calm_folder)
    flags = ("compare", "--model-dir", tmp_path, "--evaluations", 4)
    flags += ("--compressors", "auto,topk@0.01")
    flags, job = (*flags, *WAVES[:2]), WAVES[2:]
    process = start_cli(*flags, *job, env=ONE_THREAD)
    wait_until(lambda: list(tmp_path.glob("topk@0.01/model.ckpt-50.ranks.json")), 180)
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
    wanted = 200 * calm["received_bytes_per_step"]
    assert int(row["received_bytes"]) == pytest.approx(wanted, abs=200)
    assert float(row["training_seconds"]) > 150 * result["step_seconds"]
    assert (tmp_path / "report.html").read_text().count("<circle") == 3 * 2 * 4


def test_a_job_on_an_emulated_link_records_it_and_goes_on_at_another_size(tmp_path):
    try:
        with linked_hosts():
            pass
    except NamespacesUnavailableError as error:
        pytest.skip(str(error))
    flags = (
        *WAVES[:2],
        "--compressor",
        "topk+sign",
        "--sync",
        "updates",
        "--communicator",
        "hierarchical",
        "--model-dir",
        tmp_path,
    )
    layout = ("--np", 4, "--preprocessors", 1, "--link", 50, "--link-hosts", 2)
    assert "50 Mb/s" in succeed(*flags, *layout, "--steps", 40).stdout
    first = result_in(tmp_path)
    assert first["link_mbits"] == 50 and first["metrics"]["accuracy"] > 0.9
    together, alike, apart = first["weights_sha256"]
    assert together == alike != apart
    assert json.loads((tmp_path / "runs.json").read_text())["runs"][0]["hosts"] == {
        "host0": 2,
        "host1": 2,
    }
    assert succeed(*flags, "--np", 1, "--steps", 42).stderr == ""
    assert result_in(tmp_path)["metrics"]["loss"] < 1.2 * first["metrics"]["loss"]
    assert "link_mbits" not in result_in(tmp_path)


def test_a_schedule_does_what_separate_runs_do(tmp_path):
    flags = (*WAVES_JOB[:2], "--compressor", "topk", "--model-dir")
    for ranks, steps in [(2, 2), (1, 5)]:
        succeed(*flags, tmp_path / "by hand", "--np", ranks, "--steps", steps)
    schedule = ("--steps", 5, "--schedule", "2@step0,1@step2,3@step5")
    job = succeed(*flags, tmp_path / "scheduled", *schedule)
    assert re.findall(r"Waves on (\d) rank", job.stdout) == ["2", "1"]
    for key in ("weights_sha256", "steps", "metrics"):
        assert result_in(tmp_path / "scheduled")[key] == result_in(tmp_path / "by hand")[key]


def test_a_job_on_two_hosts_without_a_shared_folder_resumes_to_the_weights_of_one_host(tmp_path):
    private, flags = tmp_path / "private", (*WAVES[:2], "--compressor", "topk", "--model-dir")
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        with linked_hosts(2, private=[private], cores_each=1) as hosts:
            for steps in (3, 6):
                command = hosts.gradwire(*flags, private / "job", "--steps", steps)
                environ = {**os.environ, **ONE_THREAD}
                job = finish(subprocess.Popen(command, env=environ, text=True, **pipes))
                assert job.returncode == 0, job.stdout
    except NamespacesUnavailableError as error:
        pytest.skip(str(error))
    succeed(*flags, tmp_path / "alone", "--steps", 6)

    assert "Resuming" in job.stdout
    expected = result_in(tmp_path / "alone")["weights_sha256"]
    assert result_in(private / "host0/job")["weights_sha256"] == expected


def write_single_file(path):
    """As tf-slim's were published: its own network, 1,001 classes, TensorFlow's first format."""
    with tf.Graph().as_default(), tf.Session() as session:
        with slim.arg_scope(inception.inception_v2_arg_scope()):
            inception.inception_v2(tf.zeros([1, 224, 224, 3]), 1001, is_training=False)
        values = {each.op.name: each for each in tf.global_variables()}
        session.run(tf.global_variables_initializer())
        saver = tf.train.Saver(write_version=tf.train.SaverDef.V1)
        saver.save(session, str(path), write_meta_graph=False, write_state=False)
        return session.run(values)


@pytest.mark.ranks(1)
def test_a_single_file_checkpoint_gives_all_but_its_head(shared_dir):
    source, job = shared_dir / "inception_v2.ckpt", shared_dir / "job"
    published = write_single_file(source)
    assert [path.name for path in shared_dir.iterdir()] == [source.name]
    said = run("--model", "inception_v2", "--steps", 0, "--init-from", source, "--model-dir", job)
    assert f"Took {len(published) - 2} of {len(published)} weights" in said
    assert "The head starts anew: InceptionV2/Logits/Conv2d_1c_1x1/weights (there (1, 1," in said
    taken = saved_in(job)
    for name, value in published.items():
        assert np.array_equal(taken[name], value) == ("Logits" not in name), name
    with pytest.raises(UsageError, match="not a checkpoint of this model: it has no variable"):
        run("--model", "mnist", "--init-from", source, "--model-dir", shared_dir / "other")


@pytest.mark.ranks(2)
def test_the_auto_preset_resumes_exactly_under_averaging(shared_dir):
    flags = "--compressor topk --sync averaging --preprocessors 1 --also-compute"
    test_auto_preset.check_exact_resume(shared_dir, flags)


@pytest.mark.ranks(2)
def test_a_canned_estimator_resumes_exactly_on_two_ranks(shared_dir):
    test_estimators.check_exact_resume("canned", "--compressor topk --ratio 0.5", shared_dir)


@pytest.mark.ranks(1)
def test_a_job_under_a_name_with_any_awkward_start_is_the_plain_job(shared_dir):
    test_job_folders.check_awkward_names(6, shared_dir)


@pytest.mark.ranks(2)
def test_all_ranks_start_from_an_encoder_in_a_folder(shared_dir):
    data, folder, job = (shared_dir / name for name in ("data", "encoder", "job"))
    on_first(lambda: sets.write_voc(data))
    kernel = on_first(lambda: write_encoder(folder)["layer2.0.conv1.weight"])
    said = run(
        *test_auto_preset.SMALL,
        f"encoder={folder}",
        "--data",
        data,
        "--steps",
        0,
        "--model-dir",
        job,
    )
    assert "unet_variant=resnet18" in said and len(set(result_in(job)["weights_sha256"])) == 1
    found = saved_in(job)["UNet_v1/encoder/layer2/0/conv1/kernel"]
    np.testing.assert_array_equal(found, kernel.transpose(2, 3, 1, 0))
