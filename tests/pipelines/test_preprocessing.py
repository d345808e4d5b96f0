import io
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from PIL import Image

from benchmarks.pipeline import photo_batches
from gradwire.errors import DataError
from gradwire.pipelines.classification import colours, windows
from gradwire.pipelines.classification.labelled import StoredExample
from gradwire.pipelines.classification.preprocessing import PREPROCESSINGS, Preprocessing
from tests.pipelines.labelled_sets import encode, noise, ramps, turned

PHOTO = ramps(150, 200)
JPEG = encode(PHOTO, "JPEG", quality=95)


def apply(name, image, size=32, channels=3, training=False, seed=0, **options):
    preprocessing = Preprocessing(name, size, channels, training, **options)
    return preprocessing.apply(StoredExample(image, 0, "photo.jpg"), seed)


def distance(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


@pytest.mark.parametrize("name", PREPROCESSINGS)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("image", [JPEG, np.float32(PHOTO / 255)], ids=["jpeg", "floats"])
def test_examples_depend_on_the_seed_alone(name, channels, image):
    def example(seed):
        return apply(name, image, 32, channels, True, seed, fast_mode=seed % 2 == 0)

    seeds = [0, 1, 2, 2**32 - 1]
    alone = [example(seed) for seed in seeds]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(example, seeds * 3)), alone * 3)
    assert alone[0].shape == (32, 32, channels)
    assert {one.dtype for one in alone} == {np.dtype("u1" if image is JPEG else "f4")}
    assert len({one.tobytes() for one in alone}) == (1 if name == "none" else len(seeds))


@pytest.mark.parametrize(
    "name, box",
    [("inception", (12, 9, 188, 141)), ("vgg", (34, 9, 166, 141)), ("none", (0, 0, 200, 150))],
)
@pytest.mark.parametrize("size", [32, 100])
def test_evaluation_shows_what_pillow_crops(name, box, size):
    expected = Image.fromarray(PHOTO).resize((size, size), Image.BILINEAR, box)
    assert distance(apply(name, PHOTO, size), expected) < 0.5
    assert distance(apply(name, JPEG, size), expected) < 2


@pytest.mark.parametrize("size", [8, 32, 61])
def test_inception_is_a_crop_a_tint_and_a_flip(size):
    for seed in range(8):
        random = Random(seed)
        flip, tint = random.random() < 0.5, colours.inception_tint(random, fast_mode=True)
        top, left, height, width = windows.inception_training(random, 150, 200)
        box = left, top, left + width, top + height
        crop = np.asarray(Image.fromarray(PHOTO).resize((size, size), Image.BILINEAR, box))
        expected = (crop @ tint.mix + 255 * tint.brightness).clip(0, 255)[:, :: -1 if flip else 1]
        assert distance(apply("inception", PHOTO, size, training=True, seed=seed), expected) < 1
        assert distance(apply("inception", JPEG, size, training=True, seed=seed), expected) < 5


@pytest.mark.parametrize("shape", [(1, 1, 3), (5, 2, 1), (37, 90, 3), (64, 21, 1)])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_resizing_is_tensorflows_bilinear(shape, dtype):
    image = np.random.RandomState(0).randint(256, size=shape).astype(dtype)
    with tf.Graph().as_default(), tf.Session():
        expected = tf.image.resize_bilinear(image[None], [23, 23], half_pixel_centers=True).eval()[
            0
        ]
    tolerance = 0.501 if dtype == "uint8" else 0.01
    np.testing.assert_allclose(apply("none", image, 23, shape[2]), expected, atol=tolerance)


def test_tints_leave_grey_grey():
    mix = colours.inception_tint(Random(1), fast_mode=False).mix
    np.testing.assert_allclose(np.ones(3) @ mix, 1, atol=1e-6)
    assert distance(mix, np.eye(3)) > 0.05


def test_inceptions_crops_are_as_large_as_tensorflows():
    with tf.Graph().as_default(), tf.Session() as session:
        _, extent, _ = tf.image.sample_distorted_bounding_box(
            [300, 400, 3], tf.zeros([1, 0, 4]), 1, 1, 0.1, (3 / 4, 4 / 3), (0.1, 1), 100, True
        )
        theirs = np.array([session.run(extent)[:2] for _ in range(1000)])
    ours = np.array([windows.inception_training(Random(n), 300, 400)[2:] for n in range(1000)])
    quantiles = [np.percentile(sides, [10, 50, 90], axis=0) for sides in (ours, theirs)]
    np.testing.assert_allclose(*quantiles, rtol=0.06)


def test_cifar_shifts_by_up_to_four_pixels():
    dot = np.zeros((32, 32, 1), np.uint8)
    dot[16, 8] = 255
    shifted = [apply("cifar", dot, 32, 1, True, seed) for seed in range(300)]
    spots = [image.argmax() for image in shifted if image.any()]  # A few are darkened to black.
    assert {spot // 32 for spot in spots} == set(range(12, 21))
    assert {spot % 32 for spot in spots} == {*range(4, 13), *range(19, 28)}


AWKWARD = {
    "cmyk": encode(Image.fromarray(PHOTO).convert("CMYK"), "JPEG", quality=95),
    "progressive": encode(PHOTO, "JPEG", progressive=True, quality=95),
    "turned": turned(PHOTO, "JPEG"),
    "trailing bytes": JPEG + b"\0\0",
    "rgba": encode(Image.fromarray(PHOTO).convert("RGBA")),
    "palette": encode(Image.fromarray(PHOTO).quantize()),
}


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("channels", [1, 3])
def test_awkward_files_read_like_plain_ones(kind, channels):
    expected = apply("inception", PHOTO, channels=channels)
    assert distance(apply("inception", AWKWARD[kind], channels=channels), expected) < 4


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 2)])
@pytest.mark.parametrize("name", PREPROCESSINGS)
def test_the_smallest_images(name, shape):
    content = encode(np.full(shape, 200, np.uint8), "JPEG")
    assert np.unique(apply(name, content)).tolist() == [200]
    assert apply(name, content, training=True).shape == (32, 32, 3)


def huge_jpeg():
    frame = JPEG.index(b"\xff\xc0")
    return JPEG[: frame + 5] + b"\x23\x28\x23\x28" + JPEG[frame + 9 :]


@pytest.mark.parametrize(
    "content, cause",
    [(JPEG[:-200], "truncated"), (b"", "empty"), (b"text", "not an image"), (huge_jpeg(), "8192")],
    ids=["cut", "empty", "text", "huge"],
)
def test_a_bad_file_is_an_error_whatever_the_crop(content, cause):
    for seed in range(5):
        with pytest.raises(DataError, match=f"photo.jpg: .*{cause}"):
            apply("inception", content, training=True, seed=seed)


@pytest.mark.parametrize("name", PREPROCESSINGS)
def test_normalize(name):
    images = np.stack([noise(8, 8, 3), np.full((8, 8, 3), 0, np.uint8)])
    normalize = Preprocessing(name, 8, 3, training=False).normalize
    with tf.Graph().as_default(), tf.Session() as session:
        expected = {
            "inception": images / 127.5 - 1,
            "vgg": images - np.array([123.68, 116.78, 103.94]),
            "cifar": session.run(tf.image.per_image_standardization(np.float32(images))),
            "none": images / 255,
        }[name]
        for given in (images, np.float32(images / 255)):
            np.testing.assert_allclose(session.run(normalize(given)), expected, atol=1e-4)


@pytest.mark.parametrize("name", PREPROCESSINGS)
@pytest.mark.parametrize("shape", [(3, 7, 7, 3), (2, 7, 7, 1), (0, 7, 7, 3)])
def test_the_quick_normalization_gives_the_same_values(name, shape):
    preprocessing = Preprocessing(name, 7, shape[3], training=True)
    with tf.Graph().as_default(), tf.Session() as session:
        images = tf.constant(np.random.RandomState(0).randint(256, size=shape), tf.uint8)
        both = preprocessing.normalize(images), preprocessing.normalize_quickly(images)
        np.testing.assert_allclose(*session.run(both), atol=1e-6)


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_baseline_does_the_same_work(tmp_path, is_cached):
    Image.open(io.BytesIO(JPEG)).save(tmp_path / "photo.jpg")
    with tf.Graph().as_default(), tf.Session() as session:
        batches = photo_batches([tmp_path / "photo.jpg"], 16, 4, 1, is_cached)
        images = session.run(tf.data.make_one_shot_iterator(batches).get_next())
    assert images.shape == (4, 16, 16, 3)
    assert -1 <= images.min() < 0 < images.max() <= 1
    assert distance(images[0], images[1]) > 0
