"""Images of more than 8 bits are scaled over their data set's own range."""

import dataclasses
import functools
import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tifffile

from gradwire.errors import DataError
from gradwire.estimators.image_inputs import predict_files
from gradwire.jobs.data import open_data
from gradwire.jobs.spec import JobSpec
from gradwire.pipelines.classification.conversion import convert
from gradwire.pipelines.classification.decoding import record_pixels
from gradwire.pipelines.classification.formats import open_images
from gradwire.pipelines.factory import open_source
from gradwire.pipelines.io.conventions import NEW_JOB, Conventions, extent_of
from gradwire.pipelines.io.image_files import own_values
from tests.estimators.models import answering, task_of
from tests.jobs.commands import spec_of
from tests.pipelines.image_sets import save, spot, texture
from tests.pipelines.test_annotations import opened


def levels(number):
    """From black to white, so that the right scale gives just these back."""
    image = texture(number, (32, 32))
    image[0, :8], image[1, :8] = 0, 255
    return image


def twelve_bits(number):
    return levels(number).astype(np.uint16) * 16


def write_set(root, model, deep=twelve_bits, suffix="png"):
    for number in range(6):
        folder = root if model == "unet" else root / f"class{number % 2}"
        save(folder / f"{number}.{suffix}", deep(number))
        if model == "unet":
            save(folder / f"{number}_mask.png", spot(number, (32, 32)))


def is_among_the_levels(image):
    return any(np.array_equal(image[..., 0], levels(number)) for number in range(6))


@pytest.mark.parametrize(
    "dtype, black, step",
    [("u2", 0, 1), ("u2", 0, 16), ("u2", 30_000, 2), ("i4", -900, 9), ("f4", 2, 0.5)],
)
def test_any_range_gives_the_levels_of_the_8_bit_set(tmp_path, dtype, black, step):
    def deep(number):
        return (black + step * levels(number).astype(float)).astype(dtype)

    write_set(tmp_path, "unet", deep, "tif")
    data = opened(tmp_path)
    assert data.conventions.value_range == [black, black + 255 * step]
    assert all(is_among_the_levels(one.load()[0]) for one in [*data.training, *data.held_out])
    assert opened(tmp_path, conventions=data.conventions).fingerprint == data.fingerprint


def test_a_hot_pixel_does_not_darken_the_rest():
    values = twelve_bits(0).astype(np.float32)
    values[5, 5] = 65535
    assert NEW_JOB.settled(lambda: [extent_of(values)]).value_range == [0, 2 * 4080]


@pytest.mark.parametrize("kind", ["png", "<", ">", "zlib"])
def test_16_bit_colour_keeps_its_low_bytes(tmp_path, kind):
    values, path = np.random.RandomState(0).randint(0, 4096, (5, 7, 3), np.uint16), tmp_path / "0"
    if kind == "png":
        with tf.Graph().as_default(), tf.Session() as session:
            path.write_bytes(session.run(tf.image.encode_png(tf.constant(values))))
    else:
        options = {"compression": kind} if kind == "zlib" else {"byteorder": kind}
        tifffile.imwrite(path, values, photometric="rgb", **options)
    np.testing.assert_array_equal(own_values(path), values)


def test_labelled_images_are_scaled_in_every_form(tmp_path):
    write_set(tmp_path / "folders", "mnist")
    convert(tmp_path / "folders", tmp_path / "records")
    np.savez(tmp_path / "arrays.npz", x=list(map(twelve_bits, range(6))), y=[0, 1] * 3)
    for name in ("folders", "records", "arrays.npz"):
        images = open_images(tmp_path / name).held_out
        assert images.dtype == np.uint8 and is_among_the_levels(record_pixels(images.read(0), 1))
    source = open_source(tmp_path / "folders", preprocessing="none", image_size=32).source
    assert is_among_the_levels(source.load(0, 0)["image"])


@pytest.mark.parametrize("white, expected", [(200.5, [0, 200.5]), (1.25, None)])
def test_floats_get_a_range_only_if_1_is_far_from_white(tmp_path, white, expected):
    np.savez(tmp_path / "a.npz", x=[levels(n) / 255 * white for n in range(6)], y=[0, 1] * 3)
    assert open_images(tmp_path / "a.npz").conventions.value_range == expected


def test_a_model_of_8_bit_images_refuses_one_that_it_would_see_as_black(tmp_path):
    save(tmp_path / "dark.png", twelve_bits(0))
    with pytest.raises(DataError, match="dark.png: its values end at 4080"):
        Conventions(2).read(tmp_path / "dark.png", None, 1)
    save(tmp_path / "full.png", levels(0).astype(np.uint16) * 257)
    assert is_among_the_levels(Conventions(2).read(tmp_path / "full.png", None, 1))


def stored_job(root, model):
    write_set(root / "data", model)
    sizes = {"image_size": "32", "input_channels": "1"}
    sizes = {"validation_share": "0"} if model == "unet" else sizes
    spec = dataclasses.replace(spec_of(model=model, set=sizes), data_path=str(root / "data"))
    open_data(spec).completing(spec).save(root)
    return JobSpec.load(root)


def received(task, images):
    with tf.Graph().as_default(), tf.Session() as session:
        receiver = task.serving_input_receiver_fn()
        return session.run(receiver.features, {receiver.receiver_tensors["images"]: images})


@pytest.mark.parametrize("model", ["unet", "mnist", "flow"])
def test_the_range_is_saved_and_the_export_applies_it(tmp_path, model):
    task = stored_job(tmp_path, model).task()
    assert task.params["value_range"] == [0, 4080]
    expected = received(task, levels(0)[None, ..., None])
    task.before_export(None)
    np.testing.assert_equal(received(task, twelve_bits(0)[None, ..., None]), expected)


def test_predict_applies_the_saved_range_and_not_the_images_own(tmp_path):
    save(tmp_path / "in/dim.png", twelve_bits(0) // 2)
    seen, saved = [], {"reading_version": 2, "value_range": [0, 4080]}

    def network(inputs, signature):
        seen.append(inputs["images"].max())
        return {"probabilities": np.zeros(inputs["images"].shape)}

    def classify(images):
        seen.append(images.max())
        return [[]]

    task = task_of("unet", validation_share=0, **saved)
    task.predict(answering(network, task), tmp_path / "in", tmp_path / "masks")
    model = answering(None, task_of("mnist", **saved))
    grey = functools.partial(record_pixels, channels=1)
    predict_files(model, tmp_path / "in", tmp_path / "classes", [], grey, classify, 2)
    assert seen == [128, 128]


@pytest.mark.parametrize("model", ["unet", "mnist", "flow"])
def test_a_job_with_settings_of_version_4_keeps_the_types_full_range(tmp_path, model):
    stored_job(tmp_path, model)
    fields = json.loads((tmp_path / "settings.json").read_text())
    del fields["derived_params"]["value_range"], fields["derived_params"]["reading_version"]
    (tmp_path / "settings.json").write_text(json.dumps({**fields, "version": 4}))
    spec = JobSpec.load(tmp_path)
    data = open_data(spec)
    assert data.examples.training.load(0, 0)["image"].max() <= 16
    assert data.completing(spec).derived_params == spec.derived_params
    assert data.fingerprint != fields["data_fingerprint"]
    if model == "unet":  # As 0.1.0 has it. Other models hash the files, which depend on zlib.
        assert data.fingerprint.startswith("8bcce30d1f8de2ca")


def test_a_set_that_is_opened_again_has_the_channels_now_asked_for(tmp_path):
    write_set(tmp_path, "unet")
    for channels in (1, 3):
        image, _ = opened(tmp_path, channels=channels).training[0].load()
        assert image.shape == (32, 32, channels) and is_among_the_levels(image)
