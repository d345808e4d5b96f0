import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError
from gradwire.models import precision
from gradwire.models.image_layers import (
    ACTIVATIONS,
    ImageLayers,
    convert_format,
    mirror_to_multiple,
)
from gradwire.models.normalization import NORMALIZATIONS
from gradwire.models.weights import INITIALIZERS, random_weights
from tests.models import oracles
from tests.models.graphs import evaluate

IMAGES = np.random.RandomState(0).normal(size=(2, 4, 6, 3)).astype(np.float32)


def convolution(activation="relu", data_format="NHWC", mode=precision.FLOAT32):
    layers = ImageLayers(data_format, ACTIVATIONS[activation], INITIALIZERS["he_normal"], mode)
    inputs = mode.cast(convert_format(tf.constant(IMAGES), "NHWC", data_format))
    return convert_format(layers.convolve(inputs, "layer", 5, 3), data_format, "NHWC")


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_act_on_the_channel_axis(name, data_format):
    outputs, (kernel, bias, *alpha) = evaluate(
        lambda: (convolution(name, data_format), tf.trainable_variables())
    )
    assert not bias.any()
    assert [len(one) for one in alpha] == {"prelu_shared": [1], "prelu_not_shared": [5]}.get(
        name, []
    )
    expected = oracles.activate(name, oracles.convolve(IMAGES, kernel, bias), *alpha)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


def test_prelu_slopes_start_from_a_truncated_normal():
    def build():
        ACTIVATIONS["prelu_not_shared"](tf.zeros([1, 4000]), 1)
        return tf.trainable_variables()[0]

    alpha = evaluate(build)
    assert alpha.mean() == pytest.approx(-1, abs=0.02)
    assert 0.35 < np.abs(alpha + 1).max() <= 0.4001


@pytest.mark.parametrize(
    ("name", "variance", "reach"),
    [
        ("he_normal", 2 / 288, 2 / 0.8796),
        ("he_uniform", 2 / 288, 3**0.5),
        ("glorot_normal", 1 / 576, 2 / 0.8796),
        ("glorot_uniform", 1 / 576, 3**0.5),
    ],
)
def test_initializers_have_their_variance_and_range(name, variance, reach):
    kernel = evaluate(lambda: random_weights("kernel", [3, 3, 32, 96], INITIALIZERS[name]))
    assert kernel.var() == pytest.approx(variance, rel=0.03)
    assert np.abs(kernel).max() == pytest.approx(reach * variance**0.5, rel=0.01)


def test_orthogonal_initializer_has_gain_one():
    kernel = evaluate(lambda: random_weights("kernel", [3, 3, 4, 8], INITIALIZERS["orthogonal"]))
    matrix = kernel.reshape(36, 8)
    np.testing.assert_allclose(matrix.T @ matrix, np.eye(8), atol=1e-5)


def test_first_weights_depend_on_the_seed_and_the_name_alone():
    def draw(seed, name="a", earlier_ops=0):
        def build():
            for _ in range(earlier_ops):
                tf.no_op()
            return random_weights(name, [4, 4], INITIALIZERS["he_normal"])

        return evaluate(build, seed).tobytes()

    assert draw(0) == draw(0, earlier_ops=7)
    assert len({draw(0), draw(1), draw(0, "b"), draw(None), draw(None)}) == 5


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (16, 40)])
def test_mirroring_reaches_further_than_the_image_is_long(shape):
    images = np.random.RandomState(0).rand(1, *shape, 1).astype(np.float32)
    unknown = [None, None, None, 1]
    results = evaluate(
        lambda: [
            mirror_to_multiple(tf.placeholder_with_default(images, declared), 16)
            for declared in (images.shape, unknown)
        ]
    )
    padding = [(0, 0), *((0, -side % 16) for side in shape), (0, 0)]
    for result in results:
        np.testing.assert_array_equal(result, np.pad(images, padding, mode="symmetric"))


def test_normalizations():
    images = np.random.RandomState(0).randint(0, 256, (2, 5, 40, 3)).astype(np.float32)
    expected = {
        "zero_centered": images / 127.5 - 1,
        "zero_one": images / 255,
        "local_contrast": oracles.local_contrast(images),
    }
    results = evaluate(
        lambda: {key: one(tf.constant(images)) for key, one in NORMALIZATIONS.items()}
    )
    for name, result in results.items():
        np.testing.assert_allclose(result, expected[name], atol=1e-4)


def test_emulated_float16_rounds_values_and_gradients_in_an_optimised_graph():
    values = np.array([1.0001, 1e-9, 1e5], np.float32)
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = tf.placeholder(tf.float32, [3])
        outputs = precision.EMULATED_FLOAT16.cast(inputs)
        gradient = tf.gradients(outputs, inputs, inputs)[0]
        for result in session.run([outputs, gradient], {inputs: values}):
            assert result.dtype == np.float32
            assert result.tolist() == [1, 0, np.inf]


def test_true_float16_keeps_float32_weights_and_agrees_with_the_emulation():
    def build(mode):
        outputs = convolution("prelu_shared", mode=mode)
        return outputs, tf.gradients(outputs, tf.trainable_variables())[0]

    outputs, gradient = evaluate(lambda: build(precision.FLOAT16))
    emulated, emulated_gradient = evaluate(lambda: build(precision.EMULATED_FLOAT16))
    assert (outputs.dtype, gradient.dtype) == (np.float16, np.float32)
    np.testing.assert_allclose(outputs, emulated, atol=0.02)
    np.testing.assert_allclose(gradient, emulated_gradient, atol=0.05)


@pytest.mark.parametrize(("gpu", "arithmetic"), [(False, tf.float32), (True, tf.float16)])
def test_float16_arithmetic_is_for_gpus(monkeypatch, gpu, arithmetic):
    monkeypatch.setattr(precision, "has_gpu", lambda: gpu)
    assert precision.precision_named("fp16") == (tf.float16, arithmetic)
    with pytest.raises(UsageError, match="fp32, fp16; got 'bf16'"):
        precision.precision_named("bf16")
