"""Which tensors count as gradients, and so may be compressed."""

import pytest
import tensorflow.compat.v1 as tf

from gradwire.optimizers.backprops import BackpropLog


def added_up(gradient, start, **options):
    total = tf.Variable(tf.fill([4], start), **options)
    total.assign_add(gradient)
    return total.read_value()


# Each takes a weight's gradient, the weight and the loss.
GRADIENTS = {
    "scaled": lambda g, w, loss: 0.5 * g / tf.stop_gradient(loss),
    "clipped": lambda g, w, loss: tf.clip_by_value(tf.clip_by_global_norm([g], 1.0)[0][0], -1, 1),
    "clipped alone": lambda g, w, loss: tf.clip_by_norm(g, 1.0),
    "without NaN": lambda g, w, loss: tf.where(tf.is_nan(g), tf.zeros_like(g), g),
    "with noise": lambda g, w, loss: g + tf.random.normal([4], stddev=0.1),
    "with decay": lambda g, w, loss: g + 1e-4 * w,
    "joined and padded": lambda g, w, loss: tf.concat([g, g, tf.zeros([3])], 0),
    "of towers": lambda g, w, loss: tf.reduce_mean(tf.stack([g, g]), 0),
    "added up": lambda g, w, loss: added_up(g, 0.0, trainable=False) / 2,
    "added up in a resource": lambda g, w, loss: (
        0.1 * added_up(g, 0.0, trainable=False, use_resource=True)
    ),
}
OTHERS = {
    "loss": lambda g, w, loss: loss,
    "norm": lambda g, w, loss: tf.norm(g),
    "square": lambda g, w, loss: g * g,
    "new weight": lambda g, w, loss: w - 0.01 * g,
    "new weight with decay": lambda g, w, loss: 0.99 * w - 0.01 * g,
    "weight that has stepped": lambda g, w, loss: added_up(-0.01 * g, 0.0),
    "copy that has stepped": lambda g, w, loss: added_up(-0.01 * g, 1.0, trainable=False),
    "packed with the loss": lambda g, w, loss: tf.concat([g, [2 * loss]], 0),
    "packed with its norm": lambda g, w, loss: tf.concat([g, [tf.norm(g)]], 0),
}


@pytest.mark.parametrize("name", [*GRADIENTS, *OTHERS])
def test_only_what_holds_nothing_but_gradients_is_one(name):
    log = BackpropLog()
    with tf.Graph().as_default(), log.watching():
        weight = tf.Variable(tf.ones([4]))
        loss = tf.reduce_sum(weight**2)
        tensor = {**GRADIENTS, **OTHERS}[name](tf.gradients(loss, weight)[0], weight, loss)
        assert [each.source for each in log.origins(tensor)] == [weight] * (name in GRADIENTS)
