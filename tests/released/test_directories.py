"""Model and comparison directories that a release wrote open, evaluate, export and resume.

The folders that are named after a release are never written again. They hold six steps on two ranks
and on generated data, without their reports and TensorBoard's events. Each `<model>.npz` holds what
that release then made of one model: its export's outputs, and its variables after six more steps,
without the large ones.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.cli.jobs import result_in
from tests.jobs.commands import run, working_in
from tests.jobs.test_fine_tuning import on_first

pytestmark = pytest.mark.unoptimized

STORED = Path(__file__).parent
# The models in each folder, and the flags that name its code or its data where they are now.
FOLDERS = {
    "6b66094/topk": ([""], []),
    "6b66094/ncf-topk": ([""], []),
    "6b66094/averaging": ([""], []),
    "6b66094/ensemble": (["member-0", "member-1"], []),
    "6b66094/comparison": (["none", "topk"], []),
    "acbcebe/updates": ([""], []),
    "acbcebe/estimator": ([""], ["--model", "averaged.py"]),
    "acbcebe/auto": ([""], ["--data", "parts"]),
    "acbcebe/ncf-ids": ([""], ["--data", "ratings.csv"]),
    "acbcebe/comparison": (["none", "topk@0.05"], []),
}


def served(export, highest):
    with tf.Graph().as_default() as graph, tf.Session() as session:
        loaded = tf.saved_model.load(session, [tf.saved_model.SERVING], str(export))
        signature = loaded.signature_def[tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY]
        (given,) = [graph.get_tensor_by_name(each.name) for each in signature.inputs.values()]
        shape = [3, *(size or 16 for size in given.shape.as_list()[1:])]
        names = {f"served {key}": each.name for key, each in signature.outputs.items()}
        found = session.run(names, {given: np.random.RandomState(0).randint(0, highest, shape)})
        if "recommend" in loaded.signature_def:
            signature = loaded.signature_def["recommend"]
            users = {signature.inputs["users"].name: ["007", "é", "u3", "7"]}
            found["recommended"] = session.run(signature.outputs["items"].name, users).astype(bytes)
        return found


def resumed(model):
    reader = tf.train.NewCheckpointReader(str(model / "model.ckpt-12"))
    found = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    if json.loads((model / "model.ckpt-12.ranks.json").read_text())["renamed"]:
        # Its swapping saver now gives each average the weight's name, as under Estimator.
        for average in [name for name in found if name.endswith("/ExponentialMovingAverage")]:
            weight = average.rpartition("/")[0]
            found[weight], found[average] = found[average], found[weight]
    return found


def assert_as_released(found, stored, model, is_served):
    with np.load(STORED / (f"{stored}-{model}.npz" if model else f"{stored}.npz")) as expected:
        keys = [key for key in expected if key.startswith(("served ", "recommended")) == is_served]
        assert keys
        for key in keys:
            if expected[key].dtype.kind == "S":
                np.testing.assert_array_equal(found[key], expected[key])
            else:
                # Processors differ in the last bits. A lost residual or slot shows far above.
                np.testing.assert_allclose(found[key], expected[key], 1e-4, 1e-6, err_msg=key)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("stored", FOLDERS)
def test_a_stored_directory_scores_and_serves_as_in_its_release(stored, shared_dir):
    (models, flags), (release, name) = FOLDERS[stored], stored.split("/")
    shutil.copytree(STORED / stored, shared_dir / name)
    part = models[-1] if name == "comparison" else ""
    opened, export = ("--model-dir", shared_dir / name / part), shared_dir / "export"
    with working_in(STORED / release):
        run("evaluate", *flags, *opened, "--out", shared_dir / "scores")
        run("export", *(flags if "--model" in flags else ()), *opened, "--out", export / part)

    before = result_in(STORED / stored / part)["metrics"]
    assert result_in(shared_dir / "scores")["metrics"] == pytest.approx(before, rel=1e-5)
    for model in [part] if part else models:
        found = served(export / model, 24 if "ids" in name else 40)
        assert_as_released(found, stored, model, is_served=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stored", FOLDERS)
def test_a_stored_directory_resumes_as_in_its_release(stored, shared_dir):
    (models, flags), (release, name) = FOLDERS[stored], stored.split("/")
    folder, command = shared_dir / name, "compare" if name == "comparison" else "train"
    on_first(lambda: shutil.copytree(STORED / stored, folder))
    with working_in(STORED / release):
        run(command, *flags, "--model-dir", folder, "--steps", 12)

    for model in models:
        assert_as_released(resumed(folder / model), stored, model, is_served=False)
        result = result_in(folder / model)
        assert result["steps"] == 12
        assert result["kernels"] == ("stock" if release == "6b66094" else "onednn")
        old, new = (
            json.loads((each / model / "history.json").read_text())["points"]
            for each in (STORED / stored, folder)
        )
        assert len(new) > len(old)
        assert all(one.items() <= other.items() for one, other in zip(old, new))
    if name == "comparison":
        with (folder / "compare.csv").open() as table:
            rows = [(row["compressor"], row["steps"]) for row in csv.DictReader(table)]
        assert rows == [(model, "12") for model in models]
