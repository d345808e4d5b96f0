"""Which steps move batch normalisation's averages."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim

import gradwire.tensorflow as hvd
from gradwire.training.train_op import train_step
from tests.graph_helpers import LinearLoss, started_session

LAYERS = {
    "layers": lambda x: tf.layers.batch_normalization(x, momentum=0.5, training=True),
    "switched": lambda x: tf.layers.batch_normalization(
        x, momentum=0.5, training=tf.placeholder_with_default(True, [])
    ),
    "slim": lambda x: slim.batch_norm(x, decay=0.5),
}
SGD = tf.train.GradientDescentOptimizer


def moving_mean():
    return next(one for one in tf.global_variables() if "moving_mean" in one.name)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layer", list(LAYERS))
@pytest.mark.parametrize("use_resource", [False, True])
def test_only_an_applied_step_moves_them(layer, use_resource):
    model, inputs = LinearLoss([(4,)]), np.arange(8, dtype=np.float32).reshape(2, 2, 2, 1)
    with tf.variable_scope("network", use_resource=use_resource):
        loss = model.loss + tf.reduce_sum(LAYERS[layer](tf.constant(inputs + hvd.rank())))
    step = train_step(SGD(0.1), loss, {"loss_scale": 2.0})
    statistics = [one for one in tf.global_variables() if "moving_" in one.name]
    with started_session() as session:
        session.run(step.op, model.feed(0, np.inf))  # On the last rank only.
        np.testing.assert_array_equal(session.run(statistics), [[0], [1]])
        session.run(step.op, model.feed(1))
        assert session.run(moving_mean()) == (3.5 + hvd.rank()) / 2


@pytest.mark.parametrize("waits_for_updates", [False, True])
def test_a_value_that_is_not_finite_stays_out_of_an_applied_step(waits_for_updates):
    with tf.Graph().as_default():
        inputs, weight = tf.placeholder(tf.float32, [2, 1]), tf.Variable(0.0)
        LAYERS["layers"](inputs)
        updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        with tf.control_dependencies(updates if waits_for_updates else []):
            step = train_step(SGD(1.0), 2 * weight, {})
        with started_session() as session:
            session.run(step.op, {inputs: [[np.nan], [0]]})
            assert session.run(weight) == -2 and session.run(moving_mean()) == 0
            session.run(step.op, {inputs: [[4], [0]]})
            assert session.run(moving_mean()) == 1
