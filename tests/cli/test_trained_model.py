"""`evaluate`, `predict` and `export` on a model directory."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.cli.jobs import result_in, succeed
from tests.pipelines.image_sets import save, texture
from tests.ranks import run_cli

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


@pytest.mark.parametrize("ranks", [1, 3])
def test_evaluation_is_the_same_at_any_rank_count(trained, tmp_path, ranks):
    succeed("evaluate", "--model-dir", trained.folder, "--np", ranks, "--out", tmp_path)
    assert result_in(tmp_path) == trained.result
    assert (tmp_path / "report.html").exists()


def test_the_export_predicts_the_same_masks_with_tensorflow_alone(trained, tmp_path):
    images = {"a.png": texture(1, (40, 23)), "deeper/b.png": texture(2, (40, 23))}
    for name, pixels in images.items():
        save(tmp_path / "new" / name, pixels)
    (tmp_path / "new" / "cut.png").write_bytes((tmp_path / "new" / "a.png").read_bytes()[:90])
    flags = ("--model-dir", trained.folder, "--data", tmp_path / "new", "--out", tmp_path / "masks")
    refused = run_cli("predict", *flags, "--np", 1)
    assert refused.returncode == 2 and "cut.png" in refused.stderr
    predicted = succeed("predict", *flags, "--on-bad-record", "skip")
    assert "Wrote 2 prediction" in predicted.stdout and "cut.png" in predicted.stderr

    succeed("export", "--model-dir", trained.folder, "--out", tmp_path / "export")
    np.save(tmp_path / "images.npy", np.stack(list(images.values()))[..., None])
    paths = [tmp_path / name for name in ("export", "images.npy", "out.npy")]
    subprocess.run([sys.executable, "-I", "-c", SERVE, *map(str, paths)], check=True, timeout=120)
    probabilities = np.load(paths[-1])[..., 0]
    masks = [np.asarray(Image.open(path)) for path in sorted((tmp_path / "masks").rglob("*.png"))]
    assert probabilities.std() > 0
    np.testing.assert_array_equal(np.array(masks) > 0, probabilities > 0.5)


def test_a_folder_that_is_no_job_is_named(trained, tmp_path):
    job = run_cli("evaluate", cwd=tmp_path)
    assert job.returncode == 2 and "--model-dir" in job.stderr
    shutil.copy(trained.folder / "settings.json", tmp_path)
    job = run_cli("export", "--model-dir", tmp_path)
    assert job.returncode == 2 and f"{tmp_path} has no checkpoint" in job.stderr
