"""The guards of the shared training op, when only one rank goes wrong."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.estimators.train_op import divergence_in, train_step
from tests.graph_helpers import LinearLoss, assert_same_on_all_ranks, started_session

pytestmark = pytest.mark.ranks(1, 2, 3)

SGD = tf.train.GradientDescentOptimizer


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
