import json
import math

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from PIL import Image

from gradwire.errors import DataError, UsageError
from gradwire.estimators.unet.task import UNetTask
from gradwire.estimators.unet.tiles import predict_image, predict_window
from tests.estimators.models import answering, task_of
from tests.models import oracles
from tests.models.graphs import evaluate, started_session
from tests.pipelines.image_sets import save, spot, texture, write_dagm


def task_with(preset="default", **changes):
    return task_of("unet", preset, **changes)


def brightness(images):
    """A predictor whose answers are known."""
    return {"probabilities": (images[..., :1] + 0.25).astype(np.float32) / 256}


def evaluated(path, chosen=slice(None), **changes):
    task = task_with(**changes)
    data = task.open_data(path, False)
    data.held_out = data.held_out[chosen]
    return task.evaluate(answering(brightness, task, data))


@pytest.fixture(scope="module")
def network():
    task = task_with(input_normalization="local_contrast")
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        features, inputs, _ = task.serving_input_receiver_fn()
        (images,) = inputs.values()
        outputs = task.model_fn(
            features, None, tf.estimator.ModeKeys.PREDICT, task.params
        ).predictions
        session = started_session()
    with session:
        yield lambda batch: session.run(outputs, {images: batch}), session


def test_serving_takes_raw_images_of_any_size_with_stock_ops(network):
    predictor, session = network
    weights = session.run(session.graph.get_collection("trainable_variables"))
    for shape in [(1, 1, 1, 1), (2, 17, 30, 1)]:
        images = texture(0, shape)
        expected = oracles.sigmoid(
            oracles.unet_logits(oracles.local_contrast(images), weights, "relu")
        )
        np.testing.assert_allclose(predictor(images)["probabilities"], expected, atol=1e-4)
    kinds = " ".join({op.type for op in session.graph.get_operations()}).lower()
    assert not any(word in kinds for word in ("horovod", "gradwire", "pyfunc"))


@pytest.mark.parametrize("shape", [(421, 9, 1), (16, 421, 1)])
def test_tiles_give_the_result_of_one_pass(network, shape):
    predictor, _ = network
    image = texture(0, shape)
    whole = predictor(image[None])["probabilities"][0, ..., 0]
    np.testing.assert_allclose(predict_image(image, predictor, 288), whole, atol=2e-6, rtol=0)
    window = tuple(slice(side // 2 - 3, side // 2 + 4) for side in whole.shape)
    part = predict_window(image, window, predictor, 288)
    np.testing.assert_allclose(part, whole[window], atol=2e-6, rtol=0)


@pytest.mark.parametrize("shape", [(288, 289, 1), (700, 333, 1)])
def test_tiles_cover_the_image_and_keep_to_their_size(shape):
    def bounded(images):
        assert max(images.shape) <= 288
        return brightness(images)

    image = texture(0, shape)
    expected = brightness(image)["probabilities"][..., 0]
    np.testing.assert_array_equal(predict_image(image, bounded, 288), expected)


def test_metrics_match_the_oracle(tmp_path):
    images = [texture(n, (20 + n, 30)) // (1 + n % 3) for n in range(6)]
    masks = [spot(n, (20 + n, 30)) * (n % 2) for n in range(6)]
    masks[1] = np.where(masks[1], images[1] + 100, 0).astype(np.uint8)
    for number, (image, mask) in enumerate(zip(images, masks)):
        save(tmp_path / f"{number}.png", image)
        save(tmp_path / f"{number}_mask.png", mask)
    metrics = json.loads(json.dumps(evaluated(tmp_path, held_out_share=1.0).metrics))
    expected = oracles.metrics([(one + 0.25) / 256 for one in images], [one / 255 for one in masks])
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert metrics["true_negative_rate"] == pytest.approx(2 / 3)
    assert evaluated(tmp_path, slice(0, 6, 2), held_out_share=1.0).metrics["dice_defective"] is None


def test_predicting_nothing_flatters_the_published_key_but_not_the_headline(tmp_path):
    for number in range(8):
        save(tmp_path / f"{number}.png", texture(number) // 2)
        save(tmp_path / f"{number}_mask.png", spot(number) * (number == 0))
    metrics = evaluated(tmp_path, held_out_share=1.0).metrics
    assert metrics["IoU_THS_0.5"] == pytest.approx(0.875)
    assert [metrics[key] for key in UNetTask.METRICS] == pytest.approx([0, 0], abs=1e-6)


def test_pictures_run_from_the_best_to_the_worst():
    pictures = evaluated(None).pictures
    assert [one.caption.split(",")[0] for one in pictures[::2]] == ["Best", "Median", "Worst"]
    assert pictures[-1].caption.startswith("Worst clean image")
    dice = []
    for picture in pictures[:-1]:
        true, predicted = (picture.panels[title] > 127 for title in ("Mask", "Prediction"))
        dice.append(2 * (true & predicted).sum() / (true.sum() + predicted.sum()))
        assert float(picture.caption.split("Dice ")[1][:4]) == pytest.approx(dice[-1], abs=0.01)
    assert dice == sorted(dice, reverse=True)


def test_the_reference_preset_trains_on_whole_defective_images(tmp_path):
    write_dagm(tmp_path)
    task = task_with("reference", crop_size=32)
    source = task.open_data(tmp_path, False).training
    examples = [source.load(index, index) for index in range(3)]
    batch = {name: np.stack([one[name] for one in examples]) for name in source.signature}
    (images, masks), labels = evaluate(
        lambda: task.model_inputs(tf.nest.map_structure(tf.constant, batch))
    )
    assert (len(source), labels.tolist(), masks.max()) == (3, [1, 1, 1], 1)
    seen = {frozenset(np.rint(127.5 * (image + 1)).ravel()) for image in images}
    assert seen == {frozenset(texture(number).ravel()) for number in (1, 3, 5)}


def test_prediction_writes_a_mask_per_image_and_names_a_bad_file(tmp_path):
    save(tmp_path / "in/a/good.png", texture(0))
    (tmp_path / "in/bad.png").write_text("junk")
    task, places = task_with(), (tmp_path / "in", tmp_path / "out")
    assert task.predict(answering(brightness, task, skip=True), *places) == 1
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a/good.png"), (texture(0) > 127) * 255)
    with pytest.raises(DataError, match=r"bad\.png"):
        task.predict(answering(brightness, task), *places)


@pytest.mark.parametrize("key", UNetTask.PARAMS)
def test_every_parameter_is_checked(key):
    for value in ("other", -1, math.nan, math.inf):
        with pytest.raises(UsageError, match=f"{key} must be .*; got {value!r}"):
            task_with(**{key: value})


def test_a_crop_must_fit_the_pooling_grid():
    with pytest.raises(UsageError, match="crop_size must be a multiple of 16 .* got 50"):
        task_with(crop_size=50)
