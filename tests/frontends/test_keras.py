"""`gradwire.keras`, on a linear model whose training NumPy can follow."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.keras import optimizers as old_style

import gradwire.keras as hvd
import gradwire.tensorflow
from gradwire.errors import UsageError
from tests import oracles
from tests.graph_helpers import assert_same_on_all_ranks, gradient, topk

keras = tf.keras
SIZE, RATE, MOMENTUM = 40, 0.5, 0.5


class Custom(keras.optimizers.SGD):
    pass


def output_as_loss(_, output):
    return output


def linear_model(optimizer, start=0.0, **options):
    """The gradient of its kernel is its input."""
    first = keras.initializers.Constant(start)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=first, input_shape=[SIZE])
    model = keras.Sequential([layer])
    model.compile(optimizer, output_as_loss, **options)
    return model


def fit(model, steps, poison=None, **options):
    inputs = np.stack([gradient([SIZE], hvd.rank(), step) for step in steps])
    if poison is not None and hvd.rank() == hvd.size() - 1:
        inputs[poison, 0] = np.inf
    history = model.fit(inputs, np.zeros(len(inputs)), 1, shuffle=False, verbose=0, **options)
    assert_same_on_all_ranks(model.get_weights())
    return history.history


class Expected:
    """SGD with momentum on compressed gradients."""

    def __init__(self, compressor="topk"):
        self.weights = self.velocity = np.zeros(SIZE)
        self.exchange = oracles.Exchange(oracles.compressor_named(compressor))

    def step(self, *passes):
        sums = [sum(gradient([SIZE], rank, step) for step in passes) for rank in range(hvd.size())]
        self.velocity = MOMENTUM * self.velocity - RATE * self.exchange.step(sums)
        self.weights = self.weights + self.velocity

    def check(self, model, steps=()):
        for step in steps:
            self.step(step)
        np.testing.assert_allclose(model.get_weights()[0][:, 0], self.weights, 1e-5, 1e-5)


def in_mode(mode):
    return eager_mode() if mode == "eager" else contextlib.nullcontext()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", ["graph", "eager", "old style"])
def test_fit_follows_the_oracle_from_the_roots_weights(mode):
    with in_mode(mode):
        sgd = (old_style if mode == "old style" else keras.optimizers).SGD(RATE, MOMENTUM)
        optimizer = hvd.create_distributed_optimizer(keras, sgd, sparse_as_dense=True, grace=topk())
        assert type(optimizer).__name__ == "SGD" and isinstance(optimizer, type(sgd))
        model = linear_model(optimizer, start=hvd.rank())
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),
        ]
        assert_same_on_all_ranks(fit(model, range(4), callbacks=callbacks)["loss"])
        Expected().check(model, range(4))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_passes_accumulate(mode):
    with in_mode(mode):
        optimizer = gradwire.tensorflow.DistributedOptimizer(
            keras.optimizers.SGD(RATE, MOMENTUM), backward_passes_per_step=2, grace=topk()
        )
        model, expected = linear_model(optimizer), Expected()
        fit(model, range(5))
        expected.step(0, 1)
        expected.step(2, 3)
        expected.check(model)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("scaler", ["inside", "outside"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(scaler):
    scale = tf.train.experimental.DynamicLossScale(1024, increment_period=2)
    wrappers = [
        lambda inner: keras.mixed_precision.experimental.LossScaleOptimizer(inner, scale),
        lambda inner: hvd.DistributedOptimizer(inner, grace=topk()),
    ]
    first, second = wrappers if scaler == "inside" else reversed(wrappers)
    model = linear_model(second(first(keras.optimizers.SGD(RATE, MOMENTUM))))
    fit(model, range(5), poison=1)
    Expected().check(model, [0, 2, 3, 4])


@pytest.mark.ranks(3)
def test_minimize_exchanges_once_and_schedules_count_exchanges():
    with eager_mode():
        weights = tf.Variable(tf.zeros([SIZE]))
        sgd = keras.optimizers.SGD(1.0)
        optimizer = hvd.DistributedOptimizer(sgd, grace=topk(dense_steps=1))
        sent = [gradient([SIZE], rank) for rank in range(3)]
        for _ in range(2):
            optimizer.minimize(lambda: tf.reduce_sum(weights * sent[hvd.rank()]), [weights])
        expected = np.mean(sent, 0) + Expected().exchange.step(sent)
        np.testing.assert_allclose(weights.numpy(), -expected, 1e-5, 1e-6)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["built in", "custom", "dense"])
def test_a_loaded_optimizer_is_distributed_with_its_slots_and_compression(kind, shared_dir):
    def grc():
        return None if kind == "dense" else topk()

    plain = Custom if kind == "custom" else keras.optimizers.SGD
    rate = keras.optimizers.schedules.ExponentialDecay(RATE, 1, 1.0)
    model = linear_model(hvd.DistributedOptimizer(plain(rate, MOMENTUM), grace=grc()))
    expected = Expected("none" if kind == "dense" else "topk")
    fit(model, range(2))
    expected.check(model, range(2))
    path, objects = str(shared_dir / f"{hvd.rank()}.h5"), {"output_as_loss": output_as_loss}
    model.save(path)

    with tf.Graph().as_default():
        loaded = hvd.load_model(path, [Custom], objects, grace=grc())
        fit(loaded, range(2, 4))
        expected.exchange.residuals.clear()  # A Keras file does not hold them.
        expected.check(loaded, range(2, 4))
    with tf.Graph().as_default():
        loaded = keras.models.load_model(path, {**objects, "Custom": Custom})
        assert type(loaded.optimizer) is plain and loaded.optimizer.get_weights()[0] == 2


@pytest.mark.ranks(3)
def test_warm_up_ends_at_the_full_rate():
    model = linear_model(hvd.DistributedOptimizer(keras.optimizers.SGD(RATE), grace=topk()))
    warm_up = hvd.callbacks.LearningRateWarmupCallback(RATE, warmup_epochs=2)
    rates = fit(model, range(2), epochs=2, callbacks=[warm_up])["lr"]
    np.testing.assert_allclose(rates, [RATE * 2 / 3, RATE], 1e-6)


@pytest.mark.ranks(1, 3)
def test_values_are_exchanged_in_a_finalised_graph(ranks):
    rank, grc, expected = hvd.rank(), topk(), Expected().exchange
    variable = keras.backend.variable(rank)
    reset = variable.assign(rank)
    hvd.broadcast_global_variables(0)
    tf.get_default_graph().finalize()
    for step in range(2):
        keras.backend.get_session().run(reset)
        hvd.broadcast_global_variables(0)
        assert keras.backend.get_session().run(variable) == 0
        assert hvd.allreduce(rank + 1.0, name="loss") == pytest.approx((ranks + 1) / 2)
        assert hvd.allreduce([1] * (step + 1), op=hvd.Sum).tolist() == [ranks] * (step + 1)
        gathered = [each for each in range(ranks) for _ in range(each + 1)]
        assert hvd.allgather([rank] * (rank + 1)).tolist() == gathered
        assert hvd.broadcast(np.float32(rank), ranks - 1) == ranks - 1
        sent = [gradient([SIZE], each, step) for each in range(ranks)]
        found = hvd.allreduce(sent[rank], "values", grace=grc)
        np.testing.assert_allclose(found, expected.step(sent), 1e-5, 1e-6)


@pytest.mark.ranks(1)
def test_a_loss_scale_that_would_be_judged_before_the_exchange_is_refused():
    with eager_mode():
        weights = tf.Variable(tf.zeros([SIZE]))
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(RATE, MOMENTUM), grace=topk())
        scaler = keras.mixed_precision.experimental.LossScaleOptimizer(optimizer, "dynamic")
        with pytest.raises(UsageError, match="experimental_run_tf_function=False"):
            scaler.apply_gradients([(tf.ones([SIZE]), weights)])

        model = linear_model(scaler, experimental_run_tf_function=False)
        fit(model, range(3), poison=1)
        Expected().check(model, [0, 2])
