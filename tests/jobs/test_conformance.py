"""Every task gets the whole tool: the built-in ones, and a user's of both kinds."""

import csv
import json
import shutil
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from PIL import Image

from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.estimators import catalog
from gradwire.estimators.classifier.task import ClassifierTask
from gradwire.gathering import shards
from gradwire.tune import search
from tests.cli.jobs import result_in
from tests.graph_helpers import from_all_ranks
from tests.jobs.commands import run
from tests.jobs.test_fine_tuning import copy_without_checkpoint, saved_in
from tests.pipelines.image_sets import write_pairs
from tests.ranks import CHECKOUT
from tests.shortcuts import small_unet

EXAMPLES = CHECKOUT / "examples"
OWN_COMPRESSOR = f"{EXAMPLES}/block_sign.py:BlockSign"
FLOW = "image_size=4 filters=2 column_steps=1 channel_steps=0 inner_column_steps=0 dequant_steps=0 "
FLOW += "context_blocks=0 blocks=0 held_out_patches=5 report_samples=0 iw_images=0 components=1"

# The `--model` of each, and the settings that make it small.
TASKS = {
    "unet": ("unet", "crop_size=16 crops_per_image=2"),
    "ncf": ("ncf", "generated_users=60 generated_items=200 batch_size=64"),
    "flow": ("flow", FLOW),
    "classifier": ("mnist", "width=0.125 image_size=8 batch_size=4 generated_held_out=230"),
    "estimator": (f"{EXAMPLES}/next_character.py", "width=8 length=16 batch_size=8"),
    "task": (f"{EXAMPLES}/waves.py:Waves", "batch_size=8"),
}
TAKE_IMAGES = ("unet", "flow", "classifier")


def flags_for(name, folder):
    model, settings = TASKS[name]
    if Group().rank == 0 and name == "unet":
        write_pairs(folder / "data", "images/{}.png", "masks/{}.png", range(12))
    if Group().rank == 0 and name == "estimator":
        shutil.copy(CHECKOUT / "README.md", folder / "data")
    from_all_ranks(None)
    data = ["--data", folder / "data"] if (folder / "data").exists() else []
    return ["--model", model, *data, "--set", *settings.split()]


def served(export):
    """The export's outputs for generated inputs, and the kinds of its ops."""
    with tf.Graph().as_default() as graph, tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], str(export)).signature_def
        inputs, outputs = signature["serving_default"].inputs, signature["serving_default"].outputs
        fed = [graph.get_tensor_by_name(each.name) for each in inputs.values()]
        shapes = [[3, *(side or 16 for side in each.shape.as_list()[1:])] for each in fed]
        values = [np.random.RandomState(0).randint(0, 40, shape) for shape in shapes]
        found = session.run({key: outputs[key].name for key in outputs}, dict(zip(fed, values)))
        return found, {op.type for op in graph.get_operations()}


def test_each_built_in_kind_is_enrolled():
    def kind(model):
        task = catalog.task_class(model)
        return ClassifierTask if issubclass(task, ClassifierTask) else task

    assert set(map(kind, catalog.TASKS)) <= {kind(model) for model, _ in TASKS.values()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", TASKS)
@small_unet
@pytest.mark.unoptimized
def test_it_trains_resumes_evaluates_and_predicts(name, shared_dir):
    flags = [*flags_for(name, shared_dir), "--compressor", "topk"]
    whole, job = shared_dir / "whole", shared_dir / "job"
    named = ("--model", TASKS[name][0], "--model-dir", job)
    run(*flags, "--steps", 4, "--checkpoint-every", 2, "--model-dir", whole)
    copy_without_checkpoint(4, whole, job)
    early = saved_in(job / "model.ckpt-2")
    assert "Resuming" in run(*named)
    late = saved_in(job)
    assert any(np.ndim(late[key]) > 1 and (late[key] != early[key]).any() for key in early)
    result = result_in(job)
    assert result["weights_sha256"] == result_in(whole)["weights_sha256"][:1] * 2
    assert result["metrics"] == result_in(whole)["metrics"]
    assert result["bytes_per_step"] < result["dense_bytes_per_step"] / 3
    assert set(catalog.task_class(TASKS[name][0]).METRICS) & set(result["metrics"])

    (shared_dir / "images").mkdir(exist_ok=True)
    if Group().rank == 0:
        for number in range(4):
            Image.new("L", (16, 16), 60 * number).save(shared_dir / "images" / f"{number}.png")
    from_all_ranks(None)
    inputs = ["--data", shared_dir / "images"] * (name in TAKE_IMAGES)
    count = int(run("predict", *named, *inputs).split("Wrote ")[1].split()[0])
    written = list((job / "predictions").iterdir())
    if written[0].suffix == ".csv":
        assert len(written[0].read_text().splitlines()) == 1 + count * (10 if name == "ncf" else 1)
    assert count == 4 if name in TAKE_IMAGES else count > 10

    if name == "flow":
        check_inversion_and_samples(job)


def check_inversion_and_samples(job):
    """The samples of two ranks are those of one."""
    metrics = result_in(job)["metrics"]
    assert 0 < metrics["bits_per_dim"] < 30 and metrics["inversion_error"] < 1e-3
    run("sample", "--model-dir", job, "--count", 5, "--out", job / "2.png")
    with mock.patch.multiple(shards, shard=list, unshard=list):
        run("sample", "--model-dir", job, "--count", 5, "--out", job / "1.png")
    one, two = (Image.open(job / f"{ranks}.png") for ranks in (1, 2))
    assert one.tobytes() == two.tobytes() and len(set(one.getdata())) > 20


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", TASKS)
@small_unet
@pytest.mark.unoptimized
@mock.patch.object(search, "_TURNS", 1)
def test_it_is_compared_exported_estimated_and_tuned(name, shared_dir):
    flags, out = flags_for(name, shared_dir), shared_dir / "out"
    length = ("--steps", 1, "--evaluations", 1)
    run("compare", *flags, *length, "--compressors", OWN_COMPRESSOR, "--model-dir", out)
    with (out / "compare.csv").open() as table:
        (row,) = csv.DictReader(table)
    assert (row["compressor"], row["state"], row["steps"]) == ("BlockSign", "finished", "1")
    assert json.loads((out / "BlockSign/settings.json").read_text())["grace"]["block"] == 256

    trained = ("--model", TASKS[name][0], "--model-dir", out / "BlockSign")
    run("export", *trained)
    outputs, kinds = served(out / "BlockSign/export")
    assert all(len(each) == 3 and np.isfinite(each).all() for each in outputs.values())
    assert not [kind for kind in kinds if kind.startswith(("Horovod", "Gradwire", "PyFunc"))]

    assert "topk at 0.01" in run("estimate", *trained, "--compressors", "topk")
    run("tune", *flags, "--seconds", 0.01, "--model-dir", shared_dir / "tune")
    (split,) = json.loads((shared_dir / "tune/tune.json").read_text())["splits"][:1]
    assert split["measured"] > 0

    if name != "flow":
        with pytest.raises(UsageError, match="Sampling needs a Task with the method sample"):
            run("sample", *trained)
