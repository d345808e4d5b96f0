import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError, GradwireError, GradwireWarning, UsageError
from gradwire.pipelines.classification.formats import open_images
from gradwire.pipelines.factory import open_source
from tests.pipelines.labelled_sets import encode, examples, noise, ramps, write_files

IMAGES, LABELS = noise(4, 8, 8, 3), np.arange(4)
ARRAYS = IMAGES, LABELS


@pytest.fixture
def photos(tmp_path):
    files = {f"{name}/{n}.png": encode(ramps(20, 30 + n)) for name in "ab" for n in range(5)}
    return write_files(tmp_path, files)


@pytest.fixture
def masked(tmp_path):
    mask = np.pad(np.full((4, 4), 255, np.uint8), 8)
    files = {f"images/{n}.png": encode(noise(20, 20, seed=n)) for n in range(5)}
    return write_files(tmp_path, {**files, **{f"masks/{n}.png": encode(mask) for n in range(5)}})


def test_the_preprocessing_suits_the_images(photos):
    def chosen(data, **options):
        source = open_source(data, **options).source
        return source.preprocessing.name, source.signature["image"][1]

    assert chosen(photos) == ("inception", (224, 224, 3))
    assert chosen(photos, preprocessing="vgg", image_size=9, channels=1) == ("vgg", (9, 9, 1))
    assert chosen(ARRAYS) == ("cifar", (8, 8, 3))
    assert chosen((IMAGES[..., 0], LABELS)) == ("none", (8, 8, 1))


def test_data_without_a_split_is_delivered_whole(photos):
    opened = open_source(str(photos))
    assert (len(opened.source), opened.class_names) == (10, ["a", "b"])
    assert open_source(opened.source).source is opened.source
    with pytest.raises(DataError, match="no validation or test split"):
        open_source(photos, held_out=True)


def test_a_class_called_mask_is_a_class(tmp_path):
    files = {f"{name}/{n}.png": encode(IMAGES[n]) for name in ("mask", "no_mask") for n in (0, 1)}
    assert open_source(write_files(tmp_path, files)).class_names == ["mask", "no_mask"]


def test_images_with_masks_give_crops_or_go_through_a_function(masked):
    assert open_source(masked, image_size=16).source.load(0, 0)["mask"].shape == (16, 16, 1)

    def corner(image, mask, seed):
        return tuple(tf.ensure_shape(one[:10, :10], [10, 10, 1]) for one in (image, mask))

    source = open_source(masked, preprocessing=corner, held_out=True).source
    (example,) = examples(source)
    assert (np.count_nonzero(example["mask"]), example["label"]) == (4, 1)


def test_masks_are_not_taken_for_a_class(masked):
    with pytest.raises(DataError, match="images with masks"):
        open_images(masked)


def test_a_function_gets_the_image_and_a_seed():
    def brighten(image, seed):
        return tf.cast(image, tf.float32) + tf.random.stateless_uniform([], seed)

    source = open_source(ARRAYS, preprocessing=brighten).source
    assert source.signature["image"] == (np.float32, (8, 8, 3))
    first, again, other = (source.load(2, seed)["image"] for seed in (5, 5, 2**32 - 1))
    np.testing.assert_array_equal(np.floor(first), IMAGES[2])
    assert (first == again).all() and (first != other).all()
    assert source.finish({"image": first})["image"] is first
    unchanged = open_source(ARRAYS, preprocessing=lambda image, seed: image).source
    np.testing.assert_equal(unchanged.load(1, 0), {"image": IMAGES[1], "label": 1})


def foreign():
    with tf.Graph().as_default():
        return tf.zeros([8, 8, 3], tf.uint8)


@pytest.mark.parametrize(
    "function, complaint",
    [
        (lambda image: image, r"must take \(image, seed\)"),
        (lambda image, seed: image[: seed[0]], "must be fully known"),
        (lambda image, seed: None, "must return the image"),
        (lambda image, seed: image + foreign(), "another graph"),
        (lambda image, seed: foreign(), "another graph"),
        (lambda image, seed: tf.cast(image, tf.float32) * tf.Variable(2.0), "makes variables"),
    ],
)
def test_a_function_that_cannot_work_is_refused(function, complaint):
    with pytest.raises(UsageError, match=complaint):
        open_source(ARRAYS, preprocessing=function)


def test_stateful_randomness_is_warned_of():
    with pytest.warns(GradwireWarning, match="RandomUniform"):
        open_source(ARRAYS, preprocessing=lambda image, _: tf.image.random_flip_left_right(image))


def test_only_a_fault_of_the_record_can_be_skipped(photos):
    (photos / "b/4.png").write_bytes(b"garbage")
    source = open_source(photos, preprocessing=lambda one, _: tf.reshape(one, [20, 30, 3])).source
    with pytest.raises(DataError, match="b/4.png: is not an image"):
        source.load(9, 0)
    with pytest.raises(GradwireError, match="failed on .*a/1.png") as raised:
        source.load(1, 0)
    assert not isinstance(raised.value, DataError)
