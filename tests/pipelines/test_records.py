import os

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim

from gradwire.errors import DataError, UsageError
from gradwire.pipelines.classification.formats import find_images, open_images
from gradwire.pipelines.classification.slim_images import SlimImages
from gradwire.pipelines.io.raw_records import MakeTFRecords
from tests.pipelines.labelled_sets import contents, noise, slim_rows, write_records

pytestmark = pytest.mark.usefixtures("private_home")

IMAGES, LABELS = noise(6, 8, 8, 3), np.arange(6)
ROWS = slim_rows(IMAGES, LABELS)
RAW = {"X": IMAGES / 255, "y": np.eye(10)[LABELS]}
RAW_SHAPES = {"X": [8, 8, 3], "y": [10]}


def everything(path, skip=False):
    return find_images(path, skip).splits["train"]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_shards_are_read_in_order_and_split_by_name(tmp_path, compression):
    write_records(tmp_path / "flowers_train_00000-of-00002.tfrecord", ROWS[:2], compression)
    write_records(tmp_path / "flowers_train_00001-of-00002.tfrecord", ROWS[2:4], compression)
    write_records(tmp_path / "validation", ROWS[4:], compression)
    (tmp_path / "labels.txt").write_text("0:daisy\n1:rose\n")
    found = open_images(tmp_path)
    np.testing.assert_equal(contents(found.training), (IMAGES[:4], LABELS[:4]))
    np.testing.assert_equal(contents(found.held_out), (IMAGES[4:], LABELS[4:]))
    assert found.class_names == ["daisy", "rose", "2", "3", "4", "5"]
    assert found.training.shape == (8, 8, 3)
    assert len(everything(tmp_path / "*_train_*")) == 4


def test_raw_pixels_in_slims_layout(tmp_path):
    shape = {"image/format": b"raw", "image/height": 4, "image/width": 16}
    rows = [{**row, **shape, "image/encoded": one.tobytes()} for row, one in zip(ROWS, IMAGES)]
    pixels, _ = contents(everything(write_records(tmp_path / "data", rows)))
    np.testing.assert_array_equal(pixels, IMAGES.reshape(6, 4, 16, 3))


def start_of(path, number):
    return sum(len(one) + 16 for one in list(tf.io.tf_record_iterator(str(path)))[:number])


@pytest.mark.parametrize("number", [0, 2, 5])
@pytest.mark.parametrize("within", [0, 6, 9, 40], ids=["length", "huge", "checksum", "content"])
def test_a_flipped_byte_costs_one_record(tmp_path, number, within):
    path = write_records(tmp_path / "train.tfrecord", ROWS)
    content = bytearray(path.read_bytes())
    content[start_of(path, number) + within] ^= 0x10
    path.write_bytes(content)
    with pytest.raises(DataError, match=f"train.tfrecord, record {number}: is damaged"):
        open_images(tmp_path)
    assert len(open_images(tmp_path, skip_bad_records=True).skipped) == 1
    kept = np.delete(IMAGES, number, axis=0), np.delete(LABELS, number)
    np.testing.assert_equal(contents(everything(tmp_path, skip=True)), kept)


@pytest.mark.parametrize("kept_bytes", [3, 12, 50])
def test_a_cut_is_not_taken_for_the_end(tmp_path, kept_bytes):
    path = write_records(tmp_path / "train.tfrecord", ROWS)
    opened = everything(path)
    os.truncate(path, start_of(path, 4) + kept_bytes)
    for read in (lambda: open_images(path), lambda: opened.read(4)):
        with pytest.raises(DataError, match="record 4: the file is cut short"):
            read()
    assert len(everything(path, skip=True)) == 4


def test_at_most_half_of_the_records_are_left_out(tmp_path):
    others = [{"text": b"words"}] * 6
    assert len(everything(write_records(tmp_path / "half", ROWS + others), skip=True)) == 6
    with pytest.raises(DataError, match="6 of 11 records cannot be read"):
        everything(write_records(tmp_path / "most", ROWS[1:] + others), skip=True)


def test_what_is_missing_is_named(tmp_path):
    write_records(tmp_path / "train-00001-of-00003", [{"text": b"words"}])
    with pytest.raises(DataError, match="has 1 of the 3 shards"):
        open_images(tmp_path)
    with pytest.raises(DataError, match="record 0: has no feature image/encoded.*are: text"):
        open_images(tmp_path / "train-*")
    with pytest.raises(DataError, match="has no images"):
        open_images(tmp_path / "train-*", skip_bad_records=True)
    with pytest.raises(DataError, match="no file matches this pattern"):
        open_images(tmp_path / "val-*")


def test_shards_hold_no_descriptors(tmp_path):
    for number in range(50):
        write_records(tmp_path / f"part{number}", ROWS[:1])
    before = len(os.listdir("/proc/self/fd"))
    images = everything(tmp_path)
    assert len(contents(images)[0]) == 50
    assert len(os.listdir("/proc/self/fd")) <= before


def test_raw_records_hold_the_bytes_of_each_row(tmp_path):
    path = tmp_path / "cifar10_train.tfrecords"
    MakeTFRecords().make_tfrecords_from_arrs(RAW, str(path))
    first = tf.train.Example.FromString(next(tf.io.tf_record_iterator(str(path))))
    assert first.features.feature["X"].bytes_list.value == [RAW["X"][0].astype("<f4").tobytes()]
    rows = MakeTFRecords().read_arrs_from_tfrecords(path, RAW_SHAPES)
    np.testing.assert_equal(rows, [[np.float32(x), y] for x, y in zip(*RAW.values())])
    np.testing.assert_equal(contents(everything(path)), (IMAGES, LABELS))
    assert len(open_images(path).class_names) == 10
    with pytest.raises(DataError, match="record 0: X has 768 bytes"):
        MakeTFRecords().read_and_decode([path], {"X": [8, 8]}, 2)
    with pytest.raises(UsageError, match="equally long"):
        MakeTFRecords().make_tfrecords_from_arrs({"X": IMAGES, "y": LABELS[1:]}, path)


def test_the_queue_of_raw_records_repeats_and_keeps_pairs(tmp_path):
    MakeTFRecords.make_tfrecords_from_arrs(RAW, tmp_path / "raw")
    with tf.Graph().as_default():
        batch = dict(MakeTFRecords.read_and_decode([tmp_path / "raw"], RAW_SHAPES, 20))
        with tf.train.MonitoredSession() as session:
            values = session.run(batch)
    np.testing.assert_allclose(values["X"], RAW["X"][values["y"].argmax(axis=1)], rtol=1e-6)


def test_one_inexact_value_keeps_all_raw_records_as_floats(tmp_path):
    pixels = np.float32(IMAGES[..., :1] / 255)
    pixels[-1, 0, 0] = 0.5
    MakeTFRecords.make_tfrecords_from_arrs({"X": pixels, "y": LABELS}, tmp_path / "raw")
    assert everything(tmp_path).dtype == np.float32
    np.testing.assert_equal(contents(everything(tmp_path)), (pixels, LABELS))


@pytest.mark.parametrize(
    "arrays, complaint",
    [
        ({"X": IMAGES[:, 1:]}, "168 values"),
        ({"X": IMAGES * np.nan}, "NaN"),
        ({"y": np.ones((6, 2))}, "not one-hot"),
    ],
)
def test_wrong_raw_records_are_explained(tmp_path, arrays, complaint):
    MakeTFRecords.make_tfrecords_from_arrs({**RAW, **arrays}, tmp_path / "raw")
    with pytest.raises(DataError, match=f"raw, record 0.*{complaint}"):
        open_images(tmp_path)


def test_a_slim_dataset_gives_what_its_provider_does(tmp_path):
    rows = [{"png": row["image/encoded"], "kind": row["image/class/label"]} for row in ROWS]
    write_records(tmp_path / "own-0", [*rows, {"png": b"garbage", "kind": 0}])
    decoder = slim.tfexample_decoder.TFExampleDecoder(
        {
            "png": tf.FixedLenFeature([], tf.string),
            "format": tf.FixedLenFeature([], tf.string, "png"),
            "kind": tf.FixedLenFeature([1], tf.int64),
        },
        {
            "image": slim.tfexample_decoder.Image("png", "format", shape=[8, 8, 3]),
            "label": slim.tfexample_decoder.Tensor("kind", shape=[]),
        },
    )
    dataset = slim.dataset.Dataset(str(tmp_path / "own-*"), tf.TFRecordReader, decoder, 7, {})
    images = SlimImages(dataset)
    with tf.Graph().as_default():
        provider = slim.dataset_data_provider.DatasetDataProvider(dataset, shuffle=False)
        example = provider.get(["image", "label"])
        with tf.train.MonitoredSession() as session:
            for index in range(6):
                np.testing.assert_equal(images.read(index)[:2], session.run(example))
    assert images.shape == (8, 8, 3)
    with pytest.raises(DataError, match="own-0, record 6: the Dataset's decoder"):
        images.read(6)
