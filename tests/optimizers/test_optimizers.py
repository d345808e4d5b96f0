"""`DistributedOptimizer` and `LossScaleOptimizer` as optimizers."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.compression import grace_from_params
from gradwire.errors import GradwireWarning, UsageError
from tests.graph_helpers import (
    LinearLoss,
    assert_same_on_all_ranks,
    gradient,
    started_session,
    topk,
)

SGD = tf.train.GradientDescentOptimizer


@pytest.mark.ranks(3)
@pytest.mark.parametrize("compressor", ["none", "fp16", "topk"])
def test_replicas_agree_after_every_step_and_learn(compressor):
    inputs = tf.placeholder(tf.float32, [32, 10])
    hidden = tf.layers.dense(inputs, 32, tf.nn.relu)
    loss = tf.reduce_mean((tf.layers.dense(hidden, 1)[:, 0] - inputs[:, 0]) ** 2)
    grc = grace_from_params({"compressor": compressor, "compress_ratio": 0.1})
    optimizer = hvd.DistributedOptimizer(tf.train.AdamOptimizer(0.02), grace=grc)
    train = optimizer.minimize(loss)
    assert optimizer.get_slot_names() == ["m", "v"] and len(optimizer.variables()) == 10
    random, losses = np.random.RandomState(hvd.rank()), []
    with tf.train.MonitoredTrainingSession(hooks=[hvd.BroadcastGlobalVariablesHook(0)]) as session:
        for _ in range(60):
            losses.append(session.run([train, loss], {inputs: random.randn(32, 10)})[1])
            assert_same_on_all_ranks(session.run(tf.trainable_variables()))
    assert np.mean(losses[-10:]) < 0.2 * np.mean(losses[:3])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("compressed", [True, False])
def test_gradients_that_bypass_the_exchange_get_a_warning(compressed):
    model = LinearLoss([(5,), (3,)])
    optimizer = hvd.DistributedOptimizer(SGD(1), grace=topk() if compressed else None)
    raw = tf.gradients(model.loss, model.variables)
    with pytest.warns(GradwireWarning, match="w0:0 and 1 more that were never exchanged"):
        optimizer.apply_gradients(zip(raw, model.variables))
    exchanged = [each for each, _ in optimizer.compute_gradients(model.loss)]
    with pytest.warns(GradwireWarning, match="w1:0 that were never"):
        optimizer.apply_gradients(zip([exchanged[0], raw[1]], model.variables))
    # Any warning from here on is an error.
    optimizer.apply_gradients(zip(tf.clip_by_global_norm(exchanged, 1)[0], model.variables))
    optimizer.apply_gradients(zip(map(hvd.allreduce, raw), model.variables))
    optimizer.apply_gradients([(tf.placeholder(tf.float32, [5]), model.variables[0])])


@pytest.mark.ranks(2)
def test_a_local_variable_keeps_its_own_gradient_but_its_overflow_counts():
    model = LinearLoss([(4,), (4,)])
    optimizer = hvd.DistributedOptimizer(SGD(1), grace=grace_from_params({}), op=hvd.Sum)
    optimizer.register_local_var(model.variables[1])
    results = [each for each, _ in optimizer.compute_gradients(model.loss)]
    with started_session() as session:
        shared, local = session.run(results, model.feed(0))
        assert np.isnan(session.run(results, model.feed(0, np.inf))).all()
    np.testing.assert_array_equal(shared, gradient(4, 0) + gradient(4, 1))
    np.testing.assert_array_equal(local, gradient(4, hvd.rank(), 0, 1) / 2)


@pytest.mark.ranks(2)
def test_accumulation_sends_nothing_between_exchanges():
    model = LinearLoss([(100,)])
    grc = grace_from_params({})
    optimizer = hvd.DistributedOptimizer(SGD(1), grace=grc, backward_passes_per_step=3)
    train = optimizer.minimize(model.loss)
    with started_session() as session:
        sent = [session.run([train, optimizer.traffic], model.feed(n))[1].sent for n in range(6)]
    assert sent == [0, 0, 400, 0, 0, 400]


def test_the_dynamic_scale_halves_grows_and_stops_at_one():
    with tf.Graph().as_default():
        weight, table, unused = tf.Variable(0.0), tf.Variable(tf.zeros([3])), tf.Variable(0.0)
        fed = tf.placeholder(tf.float32, [])
        optimizer = hvd.LossScaleOptimizer(SGD(1), initial_scale=4, growth_interval=3)
        train = optimizer.minimize(weight * fed + tf.reduce_sum(tf.gather(table, [1, 1])))
        with started_session() as session:
            scales = [
                session.run([train, optimizer.loss_scale], {fed: value})[1]
                for value in [1, 1, 1, 1, np.inf, 1, np.nan, np.nan, np.nan, 1]
            ]
            assert scales == [4, 4, 4, 8, 8, 4, 4, 2, 1, 1]
            values = session.run([weight, table, unused, optimizer.skipped_steps])
    np.testing.assert_equal(values, [-6, [0, -12, 0], 0, 4])


def test_loss_scaling_saves_a_gradient_that_float16_would_lose():
    with tf.Graph().as_default():
        weight = tf.Variable(1.0)
        loss = tf.cast(tf.cast(weight, tf.float16), tf.float32) * 2.0**-30
        optimizers = [SGD(1), hvd.LossScaleOptimizer(SGD(1), 2**20)]
        gradients = [optimizer.compute_gradients(loss)[0][0] for optimizer in optimizers]
        assert started_session().run(gradients) == [0, 2.0**-30]


@pytest.mark.parametrize("scale", [0, -1, float("inf"), "auto", None])
def test_a_scale_that_cannot_work_is_refused(scale):
    with pytest.raises(UsageError, match=f"loss_scale is {scale!r}.*'dynamic'"):
        hvd.LossScaleOptimizer(SGD(1), scale)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compressor, expected", [("signsgd", 1), ("none", 0.5)])
def test_predividing_changes_no_result(compressor, expected):
    weight = tf.Variable(0.0)
    grc = grace_from_params({"compressor": compressor})
    optimizer = hvd.DistributedOptimizer(SGD(1), grace=grc, gradient_predivide_factor=4)
    ((result, _),) = optimizer.compute_gradients(weight * float(hvd.rank()))
    assert started_session().run(result) == expected


@pytest.mark.ranks(2)
def test_a_keras_optimizer_exchanges_every_gradient_and_counts_its_own_steps():
    tf.train.get_or_create_global_step()
    weights = tf.Variable(tf.zeros([4]), use_resource=True)
    loss = tf.reduce_sum(weights * (2.0 * hvd.rank()))
    grc = topk(0.25, memory="none", dense_steps=1)
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1), grace=grc)
    optimizer.get_gradients(loss, [weights])
    train = optimizer.apply_gradients(zip(tf.gradients(loss, [weights]), [weights]))
    with started_session() as session:
        session.run(train)
        session.run(train)
        assert session.run(weights).tolist() == [-2, -1, -1, -1]
