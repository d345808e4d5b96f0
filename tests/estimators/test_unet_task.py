import contextlib
import json
import math
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from PIL import Image

from gradwire.errors import DataError, UsageError
from gradwire.estimators import UNet_v1
from gradwire.estimators.unet.task import UNetTask
from gradwire.estimators.unet.tiles import Tiler
from gradwire.models.segmentation_losses import LOSSES
from gradwire.training.serving import ServingGraph
from tests.estimators.models import answering, task_of
from tests.jobs.commands import spec_of
from tests.models import oracles
from tests.models.graphs import evaluate, started_session
from tests.pipelines.image_sets import save, spot, texture, write_dagm

pytestmark = pytest.mark.unoptimized


def task_with(preset="default", **changes):
    """At the plain operating point, since these tests' models have no folder to keep another in."""
    return task_of("unet", preset, **{"validation_share": 0, **changes})


def brightness(inputs, signature=None):
    """A predictor whose answers are known."""
    return {"probabilities": (inputs["images"][..., :1] + 0.25).astype(np.float32) / 256}


def evaluated(path, chosen=slice(None), **changes):
    task = task_with(**changes)
    data = task.open_data(path, False)
    data.held_out = data.held_out[chosen]
    return task.evaluate(answering(brightness, task, data))


@contextlib.contextmanager
def untrained(task):
    with tf.Graph().as_default():
        graph = ServingGraph(task, None)
        session = started_session()

    def predict(inputs, signature=None):
        fed, fetched = graph.signature(signature)
        return session.run(fetched, {fed[name]: inputs[name] for name in fed})

    with session:
        yield predict, session


@pytest.fixture
def network():
    with untrained(task_with(input_normalization="local_contrast")) as pair:
        yield pair


def test_serving_takes_raw_images_of_any_size_with_stock_ops(network):
    predictor, session = network
    weights = session.run(session.graph.get_collection("trainable_variables"))
    for shape in [(1, 1, 1, 1), (2, 17, 30, 1)]:
        images = texture(0, shape)
        expected = oracles.sigmoid(
            oracles.unet_logits(oracles.local_contrast(images), weights, "relu")
        )
        np.testing.assert_allclose(
            predictor({"images": images})["probabilities"], expected, atol=1e-4
        )
    kinds = " ".join({op.type for op in session.graph.get_operations()}).lower()
    assert not any(word in kinds for word in ("horovod", "gradwire", "pyfunc"))


@pytest.mark.parametrize(
    "preset, changes",
    [
        ("default", {}),
        ("default", {"shrink": 1.25}),
        ("auto", {"class_names": ["a", "b", "c"], "unet_variant": "resnet8"}),
        ("auto", {"shrink": 1.5, "input_channels": 3}),
    ],
)
def test_tiles_give_the_result_of_one_pass(preset, changes):
    task = task_with(preset, tile_size=288, **changes)
    with untrained(task) as (predictor, _):
        tiler = Tiler(predictor, task.params)
        for shape in [(821, 9), (16, 821)]:
            image = texture(0, (*shape, task.params["input_channels"]))
            image[:400, :400] //= 3  # So that a tile's moments are not the image's.
            whole = predictor({"images": image[None]})
            for window in [(), tuple(slice(side // 2 - 3, side // 2 + 4) for side in shape)]:
                found = tiler.predict(image, window)
                expected = whole["probabilities"][0, ..., 0][window]
                np.testing.assert_allclose(
                    found.probabilities, expected, atol=1e-4 if changes else 2e-6, rtol=0
                )
                classes = whole["classes"][0, ..., 0][window] if "classes" in whole else 1
                assert np.mean(found.classes == classes) > 0.999


@pytest.mark.parametrize("shape", [(288, 289, 1), (700, 333, 1)])
def test_tiles_cover_the_image_and_keep_to_their_size(shape):
    def bounded(inputs, signature):
        assert max(inputs["images"].shape) <= 288
        return brightness(inputs)

    image, tiler = texture(0, shape), Tiler(bounded, task_with(tile_size=288).params)
    expected = brightness({"images": image})["probabilities"][..., 0]
    np.testing.assert_array_equal(tiler.predict(image).probabilities, expected)


def test_classes_are_scored_and_ignored_pixels_are_not(tmp_path):
    # The bright half is flagged, as the first class. Of it, 30 pixels are that class, 10 the
    # second, and 20 ignored. The second class has 10 more that are dark.
    image, mask = np.zeros((2, 10, 20), np.uint8)
    image[:, :10], mask[:3, :10], mask[3], mask[8:] = 200, 1, 2, 255
    save(tmp_path / "JPEGImages/0.png", image)
    save(tmp_path / "SegmentationClass/0.png", mask)
    (tmp_path / "class_names.txt").write_text("background\n=a\nb\nabsent")
    result = evaluated(tmp_path, held_out_share=1.0, class_names=["=a", "b", "absent"])
    scores = {key: value for key, value in result.metrics.items() if "class" in key}
    expected = {"class_dice/=a": 60 / 110, "class_iou/=a": 30 / 80, "mean_class_iou": 30 / 160}
    assert scores == pytest.approx({**expected, "class_dice/b": 0, "class_iou/b": 0}, abs=1e-6)
    assert result.metrics["dice_defective"] == pytest.approx(2 * 40 / (80 + 50))
    assert result.tables["held_out.csv"][1][:5] == ("JPEGImages/0.png", "found", 0.6154, 50, 80)


@pytest.mark.parametrize("loss", LOSSES)
def test_ignored_pixels_give_no_loss_and_no_gradient(loss):
    classes = np.zeros((2, 16, 16, 1), np.uint8)
    classes[0, :4], classes[0, 4:6], classes[:, 10:] = 1, 2, 255
    masks, logits = (classes > 0).astype(np.float32), np.random.RandomState(0).randn(2, 16, 16, 3)
    with tf.Graph().as_default(), tf.Session() as session:
        fed, network = tf.placeholder(tf.float32, logits.shape), UNet_v1(n_classes=2)
        with mock.patch.object(network, "_logits", lambda *arguments: fed):
            params = {"debug_verbosity": 0, "loss_fn_name": loss}
            spec = network((masks, masks, classes), None, tf.estimator.ModeKeys.EVAL, params)
        value, (gradient,) = session.run([spec.loss, tf.gradients(spec.loss, fed)], {fed: logits})
        logits[:, 10:] += 5
        assert session.run(spec.loss, {fed: logits}) == value
    assert not gradient[:, 10:].any() and gradient[0, :6].all()


def test_a_poor_score_on_real_data_suggests_the_preset(tmp_path):
    write_dagm(tmp_path)
    assert evaluated(None).advice == ""
    task = spec_of(model="unet", data_path=str(tmp_path), set={"validation_share": "0"}).task()
    advice = task.evaluate(answering(brightness, task, task.open_data(tmp_path, False))).advice
    assert "finds the defects poorly" in advice and "--preset auto" in advice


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
        with pytest.raises(UsageError, match=f"{key} (must be .*; got|is) {value!r}"):
            task_with(**{key: value})


def test_a_crop_must_fit_the_pooling_grid():
    with pytest.raises(UsageError, match="crop_size is 50; it must be a multiple of 16"):
        task_with(crop_size=50)


@pytest.mark.parametrize("defective, spared", [(19, 0), (20, 3)])
def test_by_default_validation_needs_enough_defects_and_leaves_the_test_set(
    tmp_path, defective, spared
):
    splits = {"train": range(defective), "val": range(30, 32), "test": range(40, 42)}
    for split, numbers in splits.items():
        for number in numbers:
            save(tmp_path / f"{split}/images/{number}.png", texture(number, (16, 16)))
            save(tmp_path / f"{split}/masks/{number}.png", np.eye(16, dtype=np.uint8) * 255)
    validation = task_of("unet").open_data(tmp_path, False).validation
    assert ["train/" in sample.name for sample in validation] == [True] * spared
