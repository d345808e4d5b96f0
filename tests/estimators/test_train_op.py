"""The guards of the shared training op, when only one rank goes wrong."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire import kungfu
from gradwire.errors import UsageError
from gradwire.training.minimization import divergence_in
from gradwire.training.train_op import train_step
from tests.graph_helpers import LinearLoss, assert_same_on_all_ranks, started_session, topk

SGD = tf.train.GradientDescentOptimizer


@pytest.mark.ranks(1, 2, 3)
def test_without_loss_scaling_one_ranks_nan_ends_all_before_any_update(ranks):
    model = LinearLoss([(10,)])
    step = train_step(SGD(1), model.loss, {"grace": {"compressor": "topk", "compress_ratio": 0.1}})
    with started_session() as session:
        session.run(step.op, model.feed(0))
        before = session.run(tf.global_variables())
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            session.run(step.op, model.feed(1, np.nan))
        np.testing.assert_equal(session.run(tf.global_variables()), before)
    assert f"the loss of rank {ranks - 1} is nan at step 1" in divergence_in(caught.value)


@pytest.mark.ranks(1, 2, 3)
def test_with_loss_scaling_the_fiftieth_skip_in_a_row_ends_all():
    model = LinearLoss([(10,)])
    step = train_step(SGD(1), model.loss, {"loss_scale": "dynamic"})
    with started_session() as session:
        for number in range(60):
            _, loss = session.run(step[:2], model.feed(number, None if number == 10 else np.nan))
            assert np.isfinite(loss)
            assert_same_on_all_ranks([loss])
        with pytest.raises(tf.errors.InvalidArgumentError, match="50 steps in a row"):
            session.run(step[:2], model.feed(60, np.nan))


@pytest.mark.ranks(1, 2, 3)
def test_each_of_two_steps_in_one_graph_has_its_own_guard():
    scaled, plain = LinearLoss([(10,)]), LinearLoss([(10,)])
    first = train_step(SGD(1), scaled.loss, {"loss_scale": 8})
    second = train_step(SGD(1), plain.loss, {})
    with started_session() as session:
        session.run([first.op, second.op], {**scaled.feed(0), **plain.feed(0)})
        session.run(first.op, scaled.feed(1, np.nan))
        with pytest.raises(tf.errors.InvalidArgumentError, match="diverged"):
            session.run(second.op, plain.feed(1, np.nan))
        assert np.isfinite(session.run(scaled.variables + plain.variables)).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loss_scale", ["none", 1024])
def test_each_ranks_own_gradient_is_clipped_before_the_mean(loss_scale):
    weights, slope = tf.Variable([0.0, 0.0]), [[30.0, 40.0], [0.2, 0.0]][hvd.rank()]
    loss = tf.reduce_sum(weights * slope)
    step = train_step(SGD(1), loss, {"loss_scale": loss_scale}, max_own_norm=1)
    with started_session() as session:
        session.run(step.op)
        assert session.run(weights) == pytest.approx([-0.4, -0.4])


class Wrapper(tf.train.Optimizer):
    def __init__(self, inner):
        super().__init__(False, "Wrapper")
        self.compute_gradients = inner.compute_gradients
        self.apply_gradients = inner.apply_gradients


@pytest.mark.ranks(2)
@pytest.mark.parametrize("grace", [None, "topk"])
def test_a_distributed_optimizer_is_exchanged_once_within_any_wrapper(grace):
    model, own = LinearLoss([(10,)]), grace and topk(0.2)
    step = train_step(Wrapper(hvd.DistributedOptimizer(SGD(1), grace=own)), model.loss, {})
    sent = [model.gradients(rank, 0)[0] for rank in range(2)]
    if grace:
        sent = [np.where(np.abs(each) >= np.sort(np.abs(each))[-2], each, 0) for each in sent]
    with started_session() as session:
        session.run(step.op, model.feed(0))
        np.testing.assert_allclose(session.run(model.variables[0]), -np.mean(sent, 0), 1e-6)


@pytest.mark.ranks(2)
def test_an_optimizer_that_exchanges_the_weights_is_refused_within_any_wrapper():
    inner = kungfu.SynchronousAveragingOptimizer(SGD(1))
    with pytest.raises(UsageError, match="Give it the optimizer that this one wraps"):
        train_step(Wrapper(inner), LinearLoss([(10,)]).loss, {})


@pytest.mark.ranks(1, 2, 3)
def test_neither_a_modules_name_nor_a_collective_in_the_model_is_an_exchange():
    weight = tf.Variable(1.0)
    optimizer = type("Descent", (SGD,), {"__module__": "train_with_horovod"})(1)
    step = train_step(optimizer, hvd.allreduce(3 * weight), {})
    with started_session() as session:
        session.run(step.op)
        assert session.run(weight) == pytest.approx(-2)
