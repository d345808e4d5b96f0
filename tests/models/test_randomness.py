"""Keyed dropout, in our own layers and in others'."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_slim as slim

from gradwire.models.randomness import RandomKey, dropout, keyed_randomness


def own_dropout(inputs, key, layer):
    return dropout(inputs, 0.25, key, layer)


def slim_dropout(inputs, key, layer):
    with keyed_randomness(key):
        return slim.dropout(inputs, 0.75, scope=layer)


@pytest.mark.parametrize("drop", [own_dropout, slim_dropout])
def test_dropout_follows_from_its_key_alone(drop):
    def run(stream="a", counter=0, layer="first"):
        with tf.Graph().as_default(), tf.Session() as session:
            ones = tf.ones([10_000])
            dropped = drop(ones, RandomKey(stream, tf.constant(counter, tf.int64)), layer)
            values = session.run(dropped)
            np.testing.assert_allclose(session.run(tf.gradients(dropped, ones)[0]), values)
            return values

    first = run()
    np.testing.assert_array_equal(run(), first)
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.02)
    for other in (run(stream="b"), run(counter=1), run(layer="second")):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.05


def test_first_weights_depend_on_the_seed_and_not_on_the_ops_built_before():
    def weights(seed, earlier_ops):
        with tf.Graph().as_default(), tf.Session() as session:
            tf.set_random_seed(seed)
            inputs = sum([tf.ones([1, 4, 4, 3])] * earlier_ops)
            with keyed_randomness(None):
                slim.conv2d(inputs, 2, 3, scope="layer")
            session.run(tf.global_variables_initializer())
            return session.run(tf.trainable_variables()[0])

    np.testing.assert_array_equal(weights(1, 1), weights(1, 5))
    assert not np.array_equal(weights(1, 1), weights(2, 1))
