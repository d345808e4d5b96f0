"""The monitors, against their formulas and against gradients whose noise is known."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire import kungfu
from gradwire.errors import GradwireWarning
from tests.graph_helpers import LinearLoss, started_session
from tests.kungfu.simulation import SIZE, Problem, Simulation, assert_close, momentum

BATCH = 8


@pytest.mark.ranks(3)
def test_the_noise_scale_follows_its_formula_in_every_second_step(ranks):
    problem, expected = Problem(), Simulation(ranks)
    optimizer = kungfu.MonitorGradientNoiseScaleOptimizer(momentum(), BATCH, 2, alpha=0.7)
    train, big = optimizer.minimize(problem.loss), BATCH * ranks
    assert optimizer.monitored.op.name == "kungfu_gradient_noise_scale"
    smooth = None
    with started_session() as session:
        for step in range(5):
            gradients = expected.gradients(step)
            mine, mean = np.sum(gradients[problem.rank] ** 2), np.sum(gradients.mean(0) ** 2)
            signal = (big * mean - BATCH * mine) / (big - BATCH)
            seen = np.array([(mine - mean) / (1 / BATCH - 1 / big), signal])
            if step % 2 == 0:
                smooth = seen if smooth is None else 0.7 * smooth + 0.3 * seen
            session.run(train, problem.feed(step))
            expected.sgd(step)
            np.testing.assert_allclose(session.run(optimizer.monitored), np.divide(*smooth), 1e-3)
        assert_close(problem.weights(session), expected.weights[problem.rank])


@pytest.mark.ranks(3)
def test_the_variance_follows_its_formula(ranks):
    problem, expected = Problem(), Simulation(ranks)
    optimizer = kungfu.MonitorGradientVarianceOptimizer(momentum(), verbose=False)
    train = optimizer.minimize(problem.loss)
    with started_session() as session:
        for step in range(3):
            variances = np.split(expected.gradients(step).var(0), [SIZE])
            session.run(train, problem.feed(step))
            expected.sgd(step)
            assert_close(session.run(optimizer.monitored), sum(map(np.linalg.norm, variances)))
        assert_close(problem.weights(session), expected.weights[problem.rank])


@pytest.mark.ranks(3)
def test_known_noise_is_recovered_through_keras_optimizers(ranks):
    """Each example's gradient is 1 + 4 z in every element, so the noise scale is 16."""
    size = 100_000
    weight = tf.Variable(tf.zeros([size]), use_resource=True)
    mine = 1 + 4 / BATCH**0.5 * np.random.RandomState(kungfu.current_rank()).randn(size)
    pairs = [(tf.constant(mine, tf.float32), weight)]
    noise = kungfu.MonitorGradientNoiseScaleOptimizer(tf.keras.optimizers.SGD(), BATCH)
    variance = kungfu.MonitorGradientVarianceOptimizer(tf.keras.optimizers.SGD())
    steps = [noise.apply_gradients(pairs), variance.apply_gradients(pairs)]
    mean = kungfu.all_reduce(pairs[0][0]) / ranks
    bare = kungfu.global_noise_scale(BATCH, BATCH * ranks, pairs[0][0], mean)
    with started_session() as session:
        session.run(steps)
        np.testing.assert_allclose(session.run([noise.monitored, bare]), 16, rtol=0.05)
        # An element's variance among n ranks is s^2 / n times a chi-squared of n - 1 degrees.
        known = 16 / BATCH / ranks * np.sqrt(size * (ranks**2 - 1))
        np.testing.assert_allclose(session.run(variance.monitored), known, rtol=0.05)


@pytest.mark.ranks(1)
def test_one_rank_trains_under_every_rule_and_measures_nothing():
    model, sgd = LinearLoss([(5,)]), tf.train.GradientDescentOptimizer(1)
    optimizers = [
        kungfu.MonitorGradientNoiseScaleOptimizer(sgd, BATCH),
        kungfu.MonitorGradientVarianceOptimizer(sgd),
        kungfu.PairAveragingOptimizer(sgd),
        kungfu.AdaptiveSGDOptimizer(sgd, interval=2),
        kungfu.AdaptiveSGDOptimizer(sgd, change_step=1),
    ]
    with pytest.warns(GradwireWarning, match="nothing to compare"):
        steps = [optimizer.minimize(model.loss) for optimizer in optimizers]
    with started_session() as session:
        for train in 2 * steps:
            session.run(train, model.feed(0))
        assert_close(session.run(model.variables[0]), -10 * model.gradients(0, 0)[0])
        assert session.run([each.monitored for each in optimizers[:2]]) == [0, 0]
