"""One rank overflows under loss scaling: all go on as if that step had not been."""

import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.errors import UsageError
from tests.graph_helpers import started_session
from tests.kungfu import simulation as sim
from tests.kungfu.simulation import Problem, Simulation, assert_close, momentum

pytestmark = pytest.mark.ranks(2)

Core = tf.train.experimental.MixedPrecisionLossScaleOptimizer
Keras = tf.keras.mixed_precision.experimental.LossScaleOptimizer

SCALERS = {
    "gradwire": hvd.LossScaleOptimizer,
    "dynamic": lambda optimizer: Core(optimizer, "dynamic"),
    "fixed": lambda optimizer: Core(optimizer, 128),
    "keras": lambda optimizer: Keras(optimizer, "dynamic"),
}


@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.parametrize(
    "name, scaler",
    [
        ("sgd", "dynamic"),
        ("sgd", "fixed"),
        ("every", "gradwire"),
        ("every", "fixed"),
        ("every", "keras"),
        ("adaptive", "dynamic"),
    ],
)
def test_all_ranks_skip_the_step(name, scaler, is_outside, ranks):
    problem, expected, is_keras = Problem(scaler == "keras"), Simulation(ranks), scaler == "keras"
    optimizer = tf.keras.optimizers.SGD(sim.RATE, sim.MOMENTUM) if is_keras else momentum()
    if is_outside:
        optimizer = SCALERS[scaler](sim.distributed(name, optimizer))
    else:
        optimizer = sim.distributed(name, SCALERS[scaler](optimizer))
    if is_keras:
        # Keras's wrapper cannot unscale slices.
        train = optimizer.minimize(problem.compute_loss, [problem.vector])
    else:
        train = optimizer.minimize(problem.loss, tf.train.get_or_create_global_step())
    with started_session() as session:
        for step in range(5):
            session.run(train, problem.feed(step, overflows=problem.rank == step % ranks))
            session.run(train, problem.feed(step))
            sim.simulate(name, expected, step)
        trained = slice(sim.SIZE if is_keras else None)
        assert_close(problem.weights(session)[trained], expected.weights[problem.rank, trained])


def test_a_scaler_outside_must_have_computed_the_gradients():
    problem = Problem()
    optimizer = hvd.LossScaleOptimizer(sim.distributed("averaging", momentum()))
    with pytest.raises(UsageError, match="put it inside"):
        optimizer.apply_gradients(momentum().compute_gradients(problem.loss))
