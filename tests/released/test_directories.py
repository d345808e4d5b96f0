"""Model and comparison directories that a release wrote open, evaluate, export and resume.

The folders in `6b66094/` are never written again. They hold six steps on two ranks and on generated
data, without their reports and TensorBoard's events. Each `<model>.npz` holds what that release
then made of one model: its export's outputs, and its weights after six more steps.
"""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.cli.jobs import result_in, succeed

STORED = Path(__file__).with_name("6b66094")
MODELS = {
    "topk": [""],
    "ncf-topk": [""],
    "averaging": [""],
    "ensemble": ["member-0", "member-1"],
    "comparison": ["none", "topk"],
}


def served(export):
    with tf.Graph().as_default() as graph, tf.Session() as session:
        loaded = tf.saved_model.load(session, [tf.saved_model.SERVING], str(export))
        signature = loaded.signature_def[tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY]
        (given,) = [graph.get_tensor_by_name(each.name) for each in signature.inputs.values()]
        inputs = np.random.RandomState(0).randint(0, 40, [3, *given.shape.as_list()[1:]])
        names = {f"served {key}": each.name for key, each in signature.outputs.items()}
        return session.run(names, {given: inputs})


def resumed(model):
    reader = tf.train.NewCheckpointReader(str(model / "model.ckpt-12"))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def use(name, work):
    """Evaluates, exports and resumes a copy. Returns its folder, its scores and its arrays."""
    folder = shutil.copytree(STORED / name, work / name)
    opened = folder / "topk" if name == "comparison" else folder
    commands = [
        ("evaluate", "--np", 1, "--model-dir", opened, "--out", work / "scores"),
        ("export", "--model-dir", opened, "--out", work / "export" / opened.relative_to(folder)),
    ]
    with ThreadPoolExecutor() as pool:
        jobs = list(pool.map(lambda command: succeed(*command), commands))
    command = "compare" if name == "comparison" else "train"
    jobs.append(succeed(command, "--model-dir", folder, "--steps", 12))
    assert [job.stderr for job in jobs] == ["", "", ""]
    arrays = {model: resumed(folder / model) for model in MODELS[name]}
    for model in arrays:
        if (work / "export" / model).exists():
            arrays[model].update(served(work / "export" / model))
    return (
        folder,
        (result_in(STORED / opened.relative_to(work)), result_in(work / "scores")),
        arrays,
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_directory_does_what_its_release_did_with_it(name, tmp_path):
    folder, (stored, scored), arrays = use(name, tmp_path)
    assert scored["metrics"] == pytest.approx(stored["metrics"], rel=1e-5)
    for model, found in arrays.items():
        with np.load(STORED / f"{name}-{model}.npz".replace("-.", ".")) as expected:
            assert set(found) >= set(expected.files)
            for key in expected.files:
                # Processors differ in the last bits. A lost residual or slot shows far above that.
                np.testing.assert_allclose(found[key], expected[key], 1e-4, 1e-6, err_msg=key)
        assert result_in(folder / model)["steps"] == 12
        assert result_in(folder / model)["kernels"] == "stock"
        before, after = (
            json.loads((each / model / "history.json").read_text())
            for each in (STORED / name, folder)
        )
        assert len(after["points"]) > len(before["points"])
        assert all(
            old.items() <= new.items() for old, new in zip(before["points"], after["points"])
        )
    if name == "comparison":
        with (folder / "compare.csv").open() as table:
            rows = [(row["compressor"], row["steps"]) for row in csv.DictReader(table)]
        assert rows == [("none", "12"), ("topk", "12")]
