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


def use(stored, work):
    """Evaluates, exports and resumes a copy. Returns its folder, its scores and its arrays."""
    (models, flags), (release, name) = FOLDERS[stored], stored.split("/")
    folder = work / name
    on_first(lambda: shutil.copytree(STORED / stored, folder))
    opened = folder / models[-1] if name == "comparison" else folder
    export = ("--out", work / "export" / opened.relative_to(folder))
    with working_in(STORED / release):
        run("evaluate", *flags, "--model-dir", opened, "--out", work / "scores")
        run("export", *flags * ("--model" in flags), "--model-dir", opened, *export)
        command = "compare" if name == "comparison" else "train"
        run(command, *flags, "--model-dir", folder, "--steps", 12)
    arrays = {model: resumed(folder / model) for model in models}
    for model in arrays:
        if (work / "export" / model).exists():
            arrays[model].update(served(work / "export" / model, 24 if "ids" in name else 40))
    before = result_in(STORED / release / opened.relative_to(work))
    return folder, (before, result_in(work / "scores")), arrays


def arrays_file(stored, model):
    return STORED / (f"{stored}-{model}.npz" if model else f"{stored}.npz")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stored", FOLDERS)
@pytest.mark.unoptimized
def test_a_stored_directory_does_what_its_release_did_with_it(stored, shared_dir):
    folder, (before, scored), arrays = use(stored, shared_dir)
    assert scored["metrics"] == pytest.approx(before["metrics"], rel=1e-5)
    for model, found in arrays.items():
        with np.load(arrays_file(stored, model)) as expected:
            assert set(found) >= set(expected.files)
            for key in expected.files:
                if expected[key].dtype.kind == "S":
                    np.testing.assert_array_equal(found[key], expected[key])
                else:
                    # Processors differ in the last bits. A lost residual or slot shows far above.
                    np.testing.assert_allclose(found[key], expected[key], 1e-4, 1e-6, err_msg=key)
        result = result_in(folder / model)
        assert result["steps"] == 12
        assert result["kernels"] == ("stock" if "6b66094" in stored else "onednn")
        old, new = (
            json.loads((each / model / "history.json").read_text())["points"]
            for each in (STORED / stored, folder)
        )
        assert len(new) > len(old)
        assert all(one.items() <= other.items() for one, other in zip(old, new))
    if "comparison" in stored:
        with (folder / "compare.csv").open() as table:
            rows = [(row["compressor"], row["steps"]) for row in csv.DictReader(table)]
        assert rows == [(model, "12") for model in arrays]
