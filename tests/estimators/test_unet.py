import io

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from PIL import Image

from gradwire.errors import UsageError
from gradwire.estimators.unet.model_fn import UNet_v1
from gradwire.models.segmentation_metrics import THRESHOLDS
from tests.models import oracles
from tests.models.graphs import evaluate, quick_config, started_session
from tests.shortcuts import small_unet

PARAMS = {
    "debug_verbosity": 0,
    "loss_fn_name": "adaptive_loss",
    "apply_manual_loss_scaling": False,
    "learning_rate": 1e-4,
    "learning_rate_decay_factor": 0.8,
    "learning_rate_decay_steps": 500,
    "rmsprop_decay": 0.9,
    "rmsprop_momentum": 0.8,
    "weight_decay": 1e-5,
}
IMAGES = np.random.RandomState(0).uniform(-1, 1, (3, 13, 20, 1)).astype(np.float32)
LABELS = np.array([1, 0, 1])
MASKS = np.float32(np.maximum(IMAGES, 0) * LABELS.reshape(3, 1, 1, 1))


def training_spec(**changes):
    features = (tf.constant(IMAGES), tf.constant(MASKS))
    return UNet_v1()(features, tf.constant(LABELS), "train", {**PARAMS, **changes})


@pytest.mark.parametrize(("variant", "count"), [("tinyUNet", 1_850_305), ("original", 29_137_793)])
def test_parameter_counts(variant, count):
    with tf.Graph().as_default():
        UNet_v1(unet_variant=variant).build_model(tf.zeros([1, 512, 512, 1]))
        assert sum(one.shape.num_elements() for one in tf.trainable_variables()) == count


@pytest.mark.parametrize(
    ("activation", "compute_format", "input_format"),
    [("relu", "NHWC", "NHWC"), ("crelu", "NCHW", "NHWC"), ("prelu_not_shared", "NCHW", "NCHW")],
)
def test_the_network_matches_the_oracle(activation, compute_format, input_format):
    model = UNet_v1("net", compute_format, input_format, 2, "tinyUNet", activation, "he_uniform")
    axes = ["NHWC".index(axis) for axis in input_format]

    def build():
        probabilities, _ = model.build_model(tf.constant(IMAGES.transpose(axes)))
        _, logits = model.build_model(tf.constant(IMAGES.transpose(axes)), False, reuse=True)
        return probabilities, logits, tf.trainable_variables()

    probabilities, logits, weights = evaluate(build)
    expected = oracles.unet_logits(IMAGES, weights, activation).transpose(axes)
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
    np.testing.assert_allclose(probabilities, oracles.sigmoid(expected), atol=1e-3)


@pytest.fixture(scope="module")
def training():
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        spec = training_spec(learning_rate_minimum=5e-5)
        with started_session() as session:
            yield spec, session


def test_named_tensors_hold_what_they_say(training):
    _, session = training
    weights = session.run(session.graph.get_collection("trainable_variables"))
    logits = oracles.unet_logits(IMAGES, weights, "relu")
    outputs = oracles.sigmoid(logits)
    scores = oracles.metrics(outputs, MASKS)
    penalty = 1e-5 * sum((one**2).sum() / 2 for one in weights)
    expected = {
        "input_image": IMAGES,
        "mask_image": MASKS,
        "labels": LABELS,
        "trainable_parameters_count": 1_850_305,
        "losses/reconstruction_loss": oracles.loss("adaptive_loss", logits, MASKS),
        "losses/l2_loss": penalty,
        "losses/total_loss": oracles.loss("adaptive_loss", logits, MASKS) + penalty,
        **{f"IoU_Metrics/iou_score_ths_{t}": scores[f"IoU_THS_{t}"] for t in THRESHOLDS},
    }
    for name in ("true_positives", "true_negatives", "false_positives", "false_negatives"):
        cell = "".join(word[0] for word in name.upper().split("_"))
        counts = [scores[f"Confusion_Matrix_{cell}_THS_{t}"] for t in THRESHOLDS]
        expected[f"Confusion_Matrix/{name}"] = counts
    for name in ("min", "max", "mean", "std"):
        expected[f"mask_{name}_val"] = getattr(MASKS, name)()
        expected[f"output_{name}_val"] = getattr(outputs, name)()
    for name, value in session.run({name: f"{name}_ref:0" for name in expected}).items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=1e-6, err_msg=name)

    pictures = {
        "input_image_jpeg": (IMAGES + 1) / 2,
        "mask_sample": MASKS,
        **{f"output_sample_ths_{t}": outputs > t for t in THRESHOLDS},
    }
    for name, jpeg in session.run({name: f"{name}_ref:0" for name in pictures}).items():
        shown = np.asarray(Image.open(io.BytesIO(jpeg))) / 255
        np.testing.assert_allclose(shown, pictures[name][0, ..., 0], atol=0.03, err_msg=name)


@pytest.mark.parametrize(("step", "rate"), [(499, 1e-4), (500, 8e-5), (1499, 6.4e-5), (9000, 5e-5)])
def test_the_learning_rate_falls_in_steps_to_its_minimum(training, step, rate):
    _, session = training
    tf.train.get_global_step(session.graph).load(step, session)
    fetched = session.run(["optimizers/global_step_ref:0", "optimizers/learning_rate_ref:0"])
    assert fetched == [step, pytest.approx(rate)]


def test_a_step_is_centred_rmsprop_and_computes_no_monitoring(training):
    spec, session = training
    with session.graph.as_default():
        bias = tf.trainable_variables()[-1]
        gradient = tf.gradients(session.graph.get_tensor_by_name("losses/total_loss_ref:0"), bias)
    before, (g,), rate = session.run([bias, gradient, "optimizers/learning_rate_ref:0"])
    trace = tf.RunMetadata()
    session.run(spec.train_op, None, tf.RunOptions(output_partition_graphs=True), trace)
    expected = -rate * g / np.sqrt(0.9 + 0.1 * g**2 - (0.1 * g) ** 2)
    np.testing.assert_allclose(session.run(bias) - before, expected, rtol=1e-4)
    ran = {node.op for graph in trace.partition_graphs for node in graph.node}
    assert "Conv2DBackpropFilter" in ran
    assert not ran & {"EncodeJpeg", "ScalarSummary", "ImageSummary", "Sign"}


def test_fp16_with_loss_scaling_trains_float32_weights():
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        spec = training_spec(precision="fp16", apply_manual_loss_scaling=True)
        assert {one.dtype.base_dtype for one in tf.trainable_variables()} == {tf.float32}
        assert any("scale" in one.name for one in tf.global_variables())
        with started_session() as session:
            weights = session.run(tf.trainable_variables())
            losses = [session.run([spec.loss, spec.train_op])[0] for _ in range(25)]
    exact = oracles.loss("adaptive_loss", oracles.unet_logits(IMAGES, weights, "relu"), MASKS)
    exact += 1e-5 * sum((one**2).sum() / 2 for one in weights)
    assert 1e-6 < abs(losses[0] / exact - 1) < 1e-2
    assert losses[-1] < losses[0]


@small_unet
def test_all_three_modes_in_a_plain_estimator(tmp_path):
    def labelled():
        return tf.data.Dataset.from_tensor_slices(((IMAGES, MASKS), LABELS)).batch(2)

    config = tf.estimator.RunConfig(str(tmp_path), 1, session_config=quick_config())
    estimator = tf.estimator.Estimator(UNet_v1(), config=config, params=PARAMS)
    estimator.train(labelled)
    result = estimator.evaluate(labelled)
    predictions = estimator.predict(lambda: tf.data.Dataset.from_tensors(IMAGES))
    expected = oracles.metrics([one["logits"] for one in predictions], MASKS)
    assert result["global_step"] == 2
    for cell in ("TP", "TN", "FP", "FN"):
        for threshold, count in zip(THRESHOLDS, result[f"Confusion_Matrix_{cell}"]):
            result[f"Confusion_Matrix_{cell}_THS_{threshold}"] = count
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    (events,) = tmp_path.glob("events.*")
    tags = {
        one.tag for event in tf.train.summary_iterator(str(events)) for one in event.summary.value
    }
    assert {"losses/total_loss", "optimizers/learning_rate", "prediction/image"} <= tags


@pytest.mark.parametrize("verbosity", [0, 1, 2])
def test_debug_verbosity_prints_shapes_and_then_adds_histograms(verbosity, capsys):
    with tf.Graph().as_default():
        UNet_v1().build_model(IMAGES, debug_verbosity=verbosity)
        assert bool(tf.get_collection(tf.GraphKeys.SUMMARIES)) == (verbosity == 2)
    printed = capsys.readouterr().err
    assert ("UNet_v1/input/conv_1/kernel (3, 3, 1, 32)" in printed) == (verbosity > 0)


@pytest.mark.parametrize("key", PARAMS)
def test_a_missing_param_is_named(key):
    with pytest.raises(UsageError, match=f"needs params {key} in train"):
        UNet_v1()((IMAGES, MASKS), LABELS, "train", {k: PARAMS[k] for k in PARAMS if k != key})


@pytest.mark.parametrize(
    "argument",
    ["compute_format", "input_format", "unet_variant", "activation_fn", "weight_init_method"],
)
def test_an_unknown_choice_is_quoted(argument):
    with pytest.raises(UsageError, match=f"{argument} must be one of .*'other'"):
        UNet_v1(**{argument: "other"})


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (IMAGES, r"must be \(images, masks\)"),
        ((IMAGES[0], MASKS), "must be NHWC"),
        ((IMAGES.astype(np.uint8), MASKS), "must be floats"),
        ((IMAGES, MASKS[:, :1]), "The masks are"),
    ],
)
def test_features_that_would_be_misread_are_refused(features, cause):
    with tf.Graph().as_default(), pytest.raises(UsageError, match=cause):
        UNet_v1()(features, LABELS, "eval", PARAMS)
