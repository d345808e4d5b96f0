"""What the commands make of a job's folder. They run in the tests' own ranks, which is quick."""

import contextlib
import csv
import dataclasses
import fcntl
import io
import json
import re
import resource
import shlex
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from PIL import Image

from gradwire.checkpoints import lock
from gradwire.checkpoints.weights import shapes_in
from gradwire.errors import DataError, UsageError
from gradwire.files import StorageError, as_argument
from gradwire.jobs import directory as job_folder
from tests.awkward_names import awkward_names
from tests.cli.jobs import result_in
from tests.jobs.commands import run, spec_of, working_in
from tests.pipelines.labelled_sets import noise, slim_rows, write_records

pytestmark = [pytest.mark.ranks(1), pytest.mark.unoptimized]

TINY = ("--model", "mnist", "--batch-size", 4, "--set", "width=0.125", "image_size=8")


def arrays(path, seed=0):
    np.savez(path, x=noise(40, 8, 8, 1, seed=seed), y=np.arange(40) % 2)
    return path


def photos(folder, count=100):
    for number, pixels in enumerate(noise(count, 8, 8)):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / str(number % 2) / f"{number}.bmp")
    return folder


def trained(shared_dir, *flags):
    job, data = shared_dir / "job", arrays(shared_dir / "data.npz")
    run("train", *TINY, "--data", data, "--model-dir", job, "--steps", 2, *flags)
    return job


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def full_disk(most_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def life_of_a_job(name):
    """In the folder `name` of the working directory."""
    folder, at = Path(name), f"--model-dir={name}"
    (folder / "data").mkdir(parents=True)
    rows = slim_rows(noise(40, 8, 8), np.arange(40) % 2)
    Path(write_records("records", rows)).rename(folder / "data" / "train.tfrecord")
    data = f"--data={folder / 'data' / '*.tfrecord'}"
    run("train", *TINY, "--compressor", "topk", data, at, "--steps", 1)
    assert "Resuming" in run("train", at, "--steps", 2)
    run("evaluate", at)
    run("export", at)
    assert len(list(folder.glob("events.*"))) == 1
    for path in folder.glob("model.ckpt-2.[id]*"):
        shutil.copy(path, folder / path.name.replace("model.ckpt-2", name))
    run("train", *TINY, data, f"{at}/next", f"--init-from={name}/{name}", "--steps", 0)
    result = result_in(folder)
    assert result_in(folder / "next")["weights_sha256"] == result["weights_sha256"]
    variables = (folder / "export/variables/variables.data-00000-of-00001").read_bytes()
    return result["weights_sha256"], result["metrics"], variables, shapes_in(folder)


def test_a_job_under_an_awkward_name_is_the_plain_job(shared_dir):
    check_awkward_names(2, shared_dir)


def check_awkward_names(count, shared_dir):
    with working_in(shared_dir):
        expected = life_of_a_job("plain")
        for name in awkward_names(count):
            assert life_of_a_job(name) == expected, name
            (typed,) = shlex.split(as_argument(name))
            assert Path(typed) == Path(name) and typed[0] not in "-~"


def test_other_data_has_its_own_result_and_is_not_in_the_curve(shared_dir):
    job, other = trained(shared_dir, "--evaluations", 2), arrays(shared_dir / "other.npz", 1)
    before = contents(job)
    assert "not the job's own result" in run("evaluate", "--model-dir", job, "--data", other)
    (own,) = (job / "evaluations").iterdir()
    assert contents(job).items() > before.items()
    assert result_in(own)["metrics"] != result_in(job)["metrics"]
    pages = [(each / "report.html").read_text() for each in (job, own)]
    charts = [re.findall("<svg.*?</svg>", page, re.DOTALL) for page in pages]
    assert charts[1] == charts[0] and len(charts[0]) == 3
    with pytest.raises(UsageError, match="holds a job, whose own result this is not"):
        run("evaluate", "--model-dir", job, "--data", other, "--out", job)
    moved = shutil.copy(shared_dir / "data.npz", shared_dir / "moved.npz")
    assert f"{job}/result.json" in run("evaluate", "--model-dir", job, "--data", moved)


def test_copied_settings_train_that_job_and_bind_nobody(shared_dir):
    job = trained(shared_dir, "--compressor", "signsgd", "--seed", 3)
    for name in ("same", "changed"):
        (shared_dir / name).mkdir()
        shutil.copy(job / "settings.json", shared_dir / name)
    assert "multiplied by 0.3" in run("train", "--model-dir", shared_dir / "same")
    assert result_in(shared_dir / "same")["weights_sha256"] == result_in(job)["weights_sha256"]

    np.savez(shared_dir / "three.npz", x=noise(30, 8, 8, 1), y=np.arange(30) % 3)
    run("train", "--model-dir", shared_dir / "changed", "--data", shared_dir / "three.npz")
    changed = json.loads((shared_dir / "changed" / "settings.json").read_text())
    assert (changed["seed"], changed["derived_params"]["num_classes"]) == (3, 3)


@pytest.mark.parametrize("steps, message", [(200, "32 records in a row"), (4, "16 of 16 examples")])
def test_data_that_is_moved_away_ends_the_job_and_no_step_on_nothing_is_saved(
    shared_dir, steps, message
):
    job, data = shared_dir / "job", photos(shared_dir / "photos")
    run("train", *TINY, "--data", data, "--model-dir", job, "--steps", 1)
    original = job_folder.Claim.take

    def move_once_it_is_opened(claim):
        data.rename(shared_dir / "elsewhere")
        original(claim)

    moving = mock.patch.object(job_folder.Claim, "take", move_once_it_is_opened)
    with moving, pytest.raises(DataError, match=message):
        run("train", "--model-dir", job, "--steps", 1 + steps, "--on-bad-record", "skip")
    assert [path.name for path in job.glob("*.ranks.json")] == ["model.ckpt-1.ranks.json"]


def test_skipped_records_and_examples_are_counted_and_their_share_is_stated(shared_dir):
    data = shared_dir / "photos"
    photos(data / "train", 20), photos(data / "test", 4)
    for name in ("train/0/0.bmp", "train/1/1.bmp", "test/0/0.bmp"):
        (data / name).write_bytes(b"BM cut")
    flags = ("--model-dir", shared_dir / "job", "--on-bad-record", "skip")
    output = run("train", *TINY, "--data", data, *flags, "--epochs", 3)
    result = result_in(shared_dir / "job")
    assert (result["skipped_records"], result["skipped_examples"]) == (3, 6)
    assert "6 example(s), 10.00% of those read" in output
    for name in ("test/1/1.bmp", "test/0/2.bmp"):
        (data / name).write_bytes(b"BM cut")
    with pytest.raises(DataError, match="3 of 4 held-out records cannot be read"):
        run("evaluate", *flags)


def test_a_comparison_remembers_its_rows_and_states_their_learning_rates(shared_dir):
    out, data = shared_dir / "out", arrays(shared_dir / "data.npz")

    def rows(*flags):
        output = run("compare", "--model-dir", out, *flags)
        assert "multiplied by 0.3 for signsgd" in output and "0.3x" in output
        assert "0.3x" in (out / "report.html").read_text()
        with (out / "compare.csv").open() as file:
            keys = ("compressor", "steps", "learning_rate_factor")
            return [" ".join(map(row.get, keys)) for row in csv.DictReader(file)]

    rows(*TINY, "--data", data, "--steps", 1, "--evaluations", 1, "--compressors", "signsgd")
    assert result_in(out / "signsgd")["learning_rate_factor"] == 0.3
    assert rows("--compressors", "topk@0.5") == ["signsgd 1 0.3", "topk@0.5 1 1.0"]
    assert rows("--steps", 3) == ["signsgd 3 0.3", "topk@0.5 3 1.0"]
    assert len(list(out.glob("signsgd/*.ranks.json"))) == 2

    older = json.loads((out / "compare.json").read_text())
    del older["compressors"], older["flags"]["evaluations"]
    (out / "compare.json").write_text(json.dumps(older))
    assert rows() == ["signsgd 3 0.3", "topk@0.5 3 1.0"]
    with pytest.raises(UsageError, match="other data, so the rows could not be compared"):
        rows("--compressors", "none", "--data", arrays(shared_dir / "other.npz", 1))


@pytest.mark.parametrize("command", ["train", "compare"])
def test_a_folder_is_locked_before_it_is_read(shared_dir, command):
    (shared_dir / {"train": "settings.json", "compare": "ensemble.json"}[command]).write_text("{")
    with (shared_dir / "lock").open("w") as other, mock.patch.object(
        lock, "_PATIENCE_SECONDS", 0.1
    ):
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(UsageError, match="Another job is training"):
            run(command, "--model-dir", shared_dir, "--set", "no_such_parameter=1")


def test_a_folder_that_another_job_has_filled_meanwhile_is_refused(shared_dir):
    claim = job_folder.Claim(shared_dir / "job")
    trained(shared_dir)
    with pytest.raises(UsageError, match="since this one started"):
        claim.take()


def test_no_file_of_a_later_release_is_read_or_replaced(shared_dir):
    job = trained(shared_dir)
    for name in ("settings", "history", "result", "ensemble", "model.ckpt-2.ranks"):
        copy = Path(shutil.copytree(job, shared_dir / name))
        (copy / f"{name}.json").write_text('{"version": 99}')
        before = contents(copy)
        for command in ("train", "evaluate"):
            with pytest.raises(DataError, match=f"{name}.json has format version 99"):
                run(command, "--model-dir", copy)
        assert contents(copy) == before
    for name in ("tune", "compare"):
        (shared_dir / name).mkdir()
        (shared_dir / name / f"{name}.json").write_text('{"version": 99}')
        with pytest.raises(DataError, match=f"{name}.json has format version 99"):
            run(name, "--model-dir", shared_dir / name)


def test_a_disk_that_refuses_gives_one_message_and_loses_no_figure(shared_dir):
    job = trained(shared_dir)
    run("export", "--model-dir", job)
    before, data = contents(job), ("--data", shared_dir / "data.npz")
    inputs, elsewhere = photos(shared_dir / "photos", 9), ("--model-dir", shared_dir / "out")
    for figure, command, *flags in [
        ("", "export", "--model-dir", job),
        ("accuracy", "evaluate", "--model-dir", job),
        ("", "predict", "--model-dir", job, "--data", inputs),
        ("Examples per second", "pipeline", *data, *elsewhere),
        ("Best: local", "tune", *TINY, *data, *elsewhere, "--seconds", 0.02),
        ("", "train", "--model-dir", job, "--steps", 3),
    ]:
        output = io.StringIO()
        with full_disk(50), pytest.raises(StorageError) as caught:
            run(command, *flags, output=output)
        message = str(caught.value)
        assert str(shared_dir) in message and message.endswith(": File too large."), message
        assert "partial" not in message and "\n" not in message and not caught.value.may_pass
        assert figure in output.getvalue()
    assert contents(job) == before


def test_a_changed_image_is_noticed_on_resume_and_an_older_fingerprint_still_fits(shared_dir):
    job = trained(shared_dir)
    fields = json.loads((job / "settings.json").read_text())
    first, _ = fields["data_fingerprint"].split("+")
    (job / "settings.json").write_text(json.dumps({**fields, "data_fingerprint": first}))
    run("train", "--model-dir", job)
    assert json.loads((job / "settings.json").read_text()) == fields
    (job / "settings.json").write_text(json.dumps({**fields, "data_fingerprint": f"{first}+0"}))
    with pytest.raises(UsageError, match="trained with other data"):
        run("train", "--model-dir", job)


def test_the_events_hold_the_graph_and_the_start(shared_dir):
    (path,) = trained(shared_dir).glob("events.*")
    kinds = [event.WhichOneof("what") for event in tf.train.summary_iterator(str(path))]
    assert kinds == ["file_version", "graph_def", "session_log", "summary"]


@pytest.mark.parametrize(
    "model, compressor, changes, factor",
    [
        ("unet", "signsgd", {}, 1),
        ("mnist", "signsgd", {}, 0.3),
        ("mnist", "signsgd", {"optimizer": "momentum"}, 1),
        ("ncf", "signsgd", {}, 0.3),
        ("ncf", "topk", {"compress_ratio": "0.04", "topk_rate_exponent": "0.5"}, 5),
    ],
)
def test_the_stated_factor_is_the_one_that_the_optimizer_gets(model, compressor, changes, factor):
    job = spec_of(model=model, compressor=compressor, set=changes)
    derived = {"num_classes": 2, "class_names": ["a", "b"], "num_users": 3, "num_items": 3}
    task = dataclasses.replace(job, derived_params={} if model == "unet" else derived).task()
    images = tf.zeros([2, 32, 32, 1], tf.uint8) if model == "unet" else tf.zeros([2, 28, 28, 1])
    numbers = dict.fromkeys(["label", "user", "item"], tf.zeros([2], tf.int32))
    inputs = task.model_inputs({"image": images, "mask": images, **numbers})
    step = tf.train.get_or_create_global_step()
    made, construct = [], tf.train.Optimizer.__init__

    def note(optimizer, *arguments, **keywords):
        made.append(optimizer)
        construct(optimizer, *arguments, **keywords)

    with mock.patch.object(tf.train.Optimizer, "__init__", note):
        task.model_fn(*inputs, tf.estimator.ModeKeys.TRAIN, task.params)
    adam = isinstance(made[0], tf.train.AdamOptimizer)
    with tf.Session() as session:
        session.run(step.initializer)
        rate = session.run(tf.convert_to_tensor(made[0]._lr if adam else made[0]._learning_rate))
    assert task.learning_rate_factor() == pytest.approx(factor)
    assert rate == pytest.approx(factor * job.params["learning_rate"])


@pytest.mark.parametrize(
    "command, name, text",
    [
        ("train", "result.json", '{"score": 1}\n{"score": 2}\n'),
        ("train", "result.json", '{"version": 1, "score": 1}'),
        ("train", "history.json", '{"loss": [3, 2]}'),
        ("train", "runs.json", "[]"),
        ("train", "report.html", "<!DOCTYPE html><p>Mine"),
        ("train", "train.log", "2020-01-01 10:00:00,123 INFO epoch 1"),
        ("train", "checkpoint", "PK"),
        ("train", "model.ckpt-2.index", "x"),
        ("train --profile", "trace.json", '{"traceEvents": []}'),
        ("train --model unet", "calibration.json", '{"focal_length": 35}'),
        ("train --model unet", "held_out.csv", "image,label"),
        ("compare", "compare.csv", "model,score"),
        ("tune", "tune.json", '{"best": 1}'),
        ("pipeline", "result.json", "{}"),
    ],
)
def test_another_tools_file_is_not_replaced(shared_dir, command, name, text):
    (shared_dir / name).write_text(text)
    name_of_command, *flags = command.split()
    model = () if "--model" in flags else TINY
    with pytest.raises(UsageError, match="not written by gradwire|gradwire did not write"):
        run(name_of_command, *model, *flags, "--model-dir", shared_dir)
    assert {path.name for path in shared_dir.iterdir()} <= {name, "lock"}
    assert (shared_dir / name).read_text() == text


def test_another_tools_file_stays_beside_a_job_that_does_not_need_its_name(shared_dir):
    for folder, name in (("job", "calibration.json"), ("out", "result.json")):
        (shared_dir / folder).mkdir()
        (shared_dir / folder / name).write_text('{"mine": 1}')
    job = trained(shared_dir)
    with pytest.raises(UsageError, match="result.json was not written by gradwire"):
        run("evaluate", "--model-dir", job, "--out", shared_dir / "out")
    for path in (job / "calibration.json", shared_dir / "out/result.json"):
        assert path.read_text() == '{"mine": 1}'
