"""Flow++'s layers, against numerical Jacobians."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from scipy import special

from gradwire.models import flow
from gradwire.models.flow.coupling import Mixture
from gradwire.models.randomness import RandomKey

SHAPE = (2, 4, 2)
TINY = flow.Architecture(8, 1, 3, 2, (1, 1, 0), 1, 1, 4, 1)


def on_halves(layer):
    split = flow.CheckerboardSplit()
    return flow.Compose([split, layer, flow.Inverse(split)])


LAYERS = {
    "ImgProc": lambda: flow.ImgProc(max_val=1),
    "Sigmoid": flow.Sigmoid,
    "Inverse": lambda: flow.Inverse(flow.Sigmoid()),
    "Norm": lambda: on_halves(flow.Norm()),
    "Pointwise": lambda: on_halves(flow.Pointwise()),
    "TupleFlip": lambda: on_halves(flow.TupleFlip()),
    "CheckerboardSplit": flow.CheckerboardSplit,
    "ChannelSplit": flow.ChannelSplit,
    "SpaceToDepth": flow.SpaceToDepth,
    "MixLogisticAttnCoupling": lambda: on_halves(flow.MixLogisticAttnCoupling(8, 2, 3, 2, 0.5)),
    "Compose": lambda: flow.Compose([flow.Sigmoid(), on_halves(flow.Norm()), flow.Sigmoid()]),
}


def flat(values):
    return np.hstack([part.reshape(len(part), -1) for part in tf.nest.flatten(values)])


def disturb(session, deviation):
    random = np.random.RandomState(1)
    for variable, value in zip(tf.trainable_variables(), session.run(tf.trainable_variables())):
        variable.load(value + deviation * random.randn(*value.shape), session)


def numerical_log_determinant(function, point, step=2e-3):
    moves = step * np.eye(point.size).reshape(-1, *point.shape)
    slopes = (flat(function(point + moves)) - flat(function(point - moves))) / (2 * step)
    return np.linalg.slogdet(slopes)[1]


def test_every_layer_is_checked():
    assert set(flow.__all__) - set(LAYERS) == {
        "Architecture",
        "Dequantizer",
        "Flow",
        "VarConfig",
        "construct",
    }


@pytest.mark.parametrize("name", LAYERS)
def test_the_log_determinant_is_the_jacobians_and_the_inverse_undoes_it(name):
    points = np.random.RandomState(0).uniform(0.1, 0.9, (16, *SHAPE))
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        layer, x = LAYERS[name](), tf.placeholder(tf.float32, [None, *SHAPE])
        initialize = layer.forward(x, vcfg=flow.VarConfig(init=True))
        y, forward = layer.forward(x)
        back, backward = layer.inverse(y)
        session.run(tf.global_variables_initializer())
        session.run(initialize, {x: points})
        disturb(session, 0.1)
        forward, back, backward = session.run([forward, back, backward], {x: points})
        expected = numerical_log_determinant(lambda batch: session.run(y, {x: batch}), points[3])
    assert forward[3] == pytest.approx(expected, abs=0.01)
    np.testing.assert_allclose(back, points, atol=1e-5)
    np.testing.assert_allclose(backward, -forward, atol=1e-3)


def test_the_dequantisers_density_is_that_of_its_noise():
    random = np.random.RandomState(0)
    noise = random.randn(4, 4, 1)
    with tf.Graph().as_default(), tf.Session() as session:
        dequantizer, _ = flow.construct(TINY)
        given = tf.placeholder(tf.float32, [None, 4, 4, 1])
        pixels = tf.zeros_like(given) + random.randint(3, size=(4, 4, 1))
        key = SimpleNamespace(normal=lambda layer, shape: given)
        y, minus_log_q = dequantizer.forward(pixels, key=key)
        session.run(tf.global_variables_initializer())
        volume = numerical_log_determinant(
            lambda batch: session.run(y, {given: batch}), noise, 0.02
        )
        added, minus_log_q = session.run([y - pixels, minus_log_q], {given: [noise]})
    assert 0 < added.min() < added.max() < 1
    log_normal = -(noise**2 + np.log(2 * np.pi)).sum() / 2
    assert minus_log_q[0] == pytest.approx(volume - log_normal, abs=0.01)


def test_the_mixture_is_exact_far_into_its_tails():
    weights, means, log_scales = np.array([0.3, 0.7]), np.array([-1, 2.0]), np.array([-7, 0.5])
    x = np.array([-500, -1, 0.3, 500])
    with tf.Graph().as_default(), tf.Session() as session:
        parts = [tf.constant(np.tile(one, (4, 1))) for one in (np.log(weights), means, log_scales)]
        logit, log_slope = Mixture(*parts).logit(tf.constant(x))
        logit, log_slope, solved = session.run([logit, log_slope, Mixture(*parts).solve(logit)])
    cumulative = special.expit((x[1:3, None] - means) / np.exp(log_scales)) @ weights
    np.testing.assert_allclose(logit[1:3], special.logit(cumulative))
    np.testing.assert_allclose(log_slope[[0, 3]], -0.5)
    np.testing.assert_allclose(solved, x, rtol=1e-8, atol=1e-8)


@pytest.mark.unoptimized
def test_a_whole_flow_is_finite_on_saturated_pixels_and_comes_back():
    images = np.random.RandomState(0).randint(256, size=(16, 8, 8, 3)).astype(np.float32)
    saturated = np.stack([0 * images[0], 0 * images[0] + 255, 255 * (images[0] > 128)])
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        dequantizer, main = flow.construct(TINY)
        both, x = flow.Compose([dequantizer, main]), tf.placeholder(tf.float32, [None, 8, 8, 3])
        key = RandomKey("test", tf.constant(0, tf.int64))
        initialize = both.forward(x, vcfg=flow.VarConfig(init=True), key=key)
        noisy, first = dequantizer.forward(x, key=key)
        latents, second = main.forward(noisy)
        gradients = tf.gradients([first, second, latents], tf.trainable_variables())
        error = tf.reduce_max(tf.abs(main.inverse(latents)[0] - noisy))
        session.run(tf.global_variables_initializer())
        session.run(initialize, {x: images})
        assert session.run(error, {x: images}) < 1e-3
        values = session.run([first, second, error, *gradients], {x: saturated})
    assert all(np.isfinite(value).all() for value in values) and values[2] < 1e-3


def test_the_published_model_has_its_parameter_count():
    with tf.Graph().as_default():
        key = RandomKey("test", tf.constant(0, tf.int64))
        flow.Compose(flow.construct()).forward(tf.zeros([1, 32, 32, 3]), key=key)
        assert sum(one.shape.num_elements() for one in tf.trainable_variables()) == 31_443_440
