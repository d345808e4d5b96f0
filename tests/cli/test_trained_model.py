"""`evaluate`, `predict` and `export` on a model directory."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from PIL import Image

from gradwire.errors import GradwireError, UsageError
from tests.cli.jobs import result_in, succeed
from tests.jobs.commands import run, spec_of
from tests.pipelines.image_sets import save, texture

# Only TensorFlow is imported, and the graph may need no other op library.
SERVE = """
import sys
import numpy as np
import tensorflow as tf

export, images, out = sys.argv[1:]
with tf.Session() as session:
    meta = tf.saved_model.loader.load(session, ["serve"], export)
    assert not any(name.startswith(("horovod", "gradwire")) for name in sys.modules)
    signature = meta.signature_def["serving_default"]
    feed = {signature.inputs["images"].name: np.load(images)}
    np.save(out, session.run(signature.outputs["probabilities"].name, feed))
"""


def test_one_rank_evaluates_to_the_figures_of_two(trained, tmp_path):
    succeed("evaluate", "--model-dir", trained.folder, "--np", 1, "--out", tmp_path)
    assert result_in(tmp_path) == trained.result
    assert (tmp_path / "report.html").exists()


@pytest.fixture(scope="module")
def export(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "export"
    succeed("export", "--model-dir", trained.folder, "--out", folder)
    return folder


def test_the_dice_is_that_of_the_export_on_the_held_out_defects(trained, export, data):
    with (trained.folder / "held_out.csv").open() as table:
        names = [Path(row["file"]).name for row in csv.DictReader(table)]
    images, masks = (
        np.array([np.asarray(Image.open(data / kind / name)) for name in names])[..., None]
        for kind in ("images", "masks")
    )
    with tf.Graph().as_default(), tf.Session() as session:
        loaded = tf.saved_model.load(session, ["serve"], str(export))
        signature = loaded.signature_def["serving_default"]
        feed = {signature.inputs["images"].name: images}
        flagged = session.run(signature.outputs["probabilities"].name, feed) > 0.5
    dice = [
        2 * np.sum(found & true) / (found.sum() + true.sum())
        for found, true in zip(flagged, masks > 0)
        if true.any()
    ]
    assert np.mean(dice) > 0
    assert trained.result["metrics"]["dice_defective"] == pytest.approx(np.mean(dice), abs=1e-4)


def test_the_export_predicts_the_same_masks_with_tensorflow_alone(trained, export, tmp_path):
    images = {"a.png": texture(1, (40, 23)), "deeper/b.png": texture(2, (40, 23))}
    for name, pixels in images.items():
        save(tmp_path / "new" / name, pixels)
    (tmp_path / "new" / "cut.png").write_bytes((tmp_path / "new" / "a.png").read_bytes()[:90])
    flags = ("--model-dir", trained.folder, "--data", tmp_path / "new", "--out", tmp_path / "masks")
    predicted = succeed("predict", *flags, "--on-bad-record", "skip", "--np", 1)
    assert "Wrote 2 prediction" in predicted.stdout and "cut.png" in predicted.stderr

    np.save(tmp_path / "images.npy", np.stack(list(images.values()))[..., None])
    paths = [export, tmp_path / "images.npy", tmp_path / "out.npy"]
    subprocess.run([sys.executable, "-I", "-c", SERVE, *map(str, paths)], check=True, timeout=120)
    probabilities = np.load(paths[-1])[..., 0]
    masks = [np.asarray(Image.open(path)) for path in sorted((tmp_path / "masks").rglob("*.png"))]
    assert probabilities.std() > 0
    np.testing.assert_array_equal(np.array(masks) > 0, probabilities > 0.5)


@pytest.mark.ranks(1)
def test_a_folder_that_is_no_job_is_named(shared_dir):
    with pytest.raises(UsageError, match="--model-dir"):
        run("evaluate")
    spec_of(model="unet").save(shared_dir)
    with pytest.raises(GradwireError, match=f"{shared_dir} has no checkpoint") as caught:
        run("export", "--model-dir", shared_dir)
    assert caught.value.exit_code == 2
