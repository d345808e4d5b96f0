import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from PIL import Image

from gradwire.errors import DataError, UsageError
from gradwire.pipelines.classification.conversion import convert
from gradwire.pipelines.classification.formats import open_images
from gradwire.pipelines.factory import open_source
from tests.pipelines.labelled_sets import (
    contents,
    encode,
    examples,
    noise,
    ramps,
    turned,
    write_files,
)
from tests.ranks import run_cli

PHOTO = ramps(24, 40)
FILES = {
    "train/cat/1.jpg": encode(PHOTO, "JPEG"),
    "train/cat/2.jpg": turned(PHOTO, "JPEG"),
    "train/cat/3.png": turned(PHOTO, "PNG"),
    "train/dog/1.jpg": encode(Image.fromarray(PHOTO).convert("CMYK"), "JPEG"),
    "train/dog/2.png": encode(PHOTO[..., 0].astype(np.uint16) * 257),
    "val/dog/1.gif": encode(PHOTO, "GIF"),
}


def assert_same_examples(one, other, **options):
    np.testing.assert_equal(*(examples(open_source(at, **options).source) for at in (one, other)))


def test_the_command_writes_what_tensorflow_reads(tmp_path):
    data, out = write_files(tmp_path / "data", FILES), tmp_path / "out"
    job = run_cli("convert", "--data", data, "--out", out, "--shards", 2)
    assert job.returncode == 0, job.stderr
    shards = ["train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"]
    assert sorted(path.name for path in out.iterdir()) == ["labels.txt", *shards]
    assert (out / "labels.txt").read_text() == "0:cat\n1:dog\n"
    stored = [
        tf.train.Example.FromString(record).features.feature["image/encoded"].bytes_list.value[0]
        for shard in shards
        for record in tf.io.tf_record_iterator(str(out / shard))
    ]
    assert stored[0] == FILES["train/cat/1.jpg"]
    with tf.Graph().as_default(), tf.Session() as session:
        for image in session.run([tf.image.decode_png(content, 3) for content in stored]):
            assert np.abs(image[..., 0] - PHOTO[..., 0].astype(float)).mean() < 16
    assert_same_examples(data, out)
    assert_same_examples(data, out, held_out=True, training=False)


@pytest.mark.parametrize("scale", [255, 256])
def test_arrays_without_a_split_keep_their_values_and_their_held_out_share(tmp_path, scale):
    data, out = tmp_path / "set.npz", tmp_path / "out"
    np.savez(data, X=noise(10, 6, 9, 3) / scale, y=np.arange(10) % 2)
    convert(data, out, shards=3)
    assert_same_examples(data, out)
    np.testing.assert_equal(*(contents(open_images(at).held_out) for at in (data, out)))


def test_class_folders_without_a_split_keep_their_held_out_share(tmp_path):
    files = {f"{n % 2}/{n}.png": encode(noise(4, 4, seed=n)) for n in range(20)}
    data, out = write_files(tmp_path / "data", files), tmp_path / "out"
    convert(data, out)
    np.testing.assert_equal(*(contents(open_images(at).held_out) for at in (data, out)))


def test_a_failure_leaves_nothing_and_a_result_is_not_overwritten(tmp_path):
    data = write_files(
        tmp_path / "data", {**FILES, "val/dog/2.jpg": FILES["train/cat/1.jpg"][:-40]}
    )
    with pytest.raises(DataError, match="val/dog/2.jpg"):
        convert(data, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [data]
    result = convert(data, tmp_path / "out", skip_bad_records=True)
    assert (result.written, len(result.skipped)) == ({"train": 5, "validation": 1}, 1)
    with pytest.raises(UsageError, match="not an empty folder"):
        convert(data, tmp_path / "out", skip_bad_records=True)
