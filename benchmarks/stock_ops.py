"""The baseline: top-k with error feedback in TensorFlow's own ops, one tensor at a time.

This is how GRACE does it. Where there is a choice, the baseline gets the faster way: an unsorted
`top_k`, one message for values and indices, and one scatter for all ranks.
"""

import horovod.tensorflow as hvd
import tensorflow.compat.v1 as tf


def top_k_step(gradient: tf.Tensor, ratio: float, ranks: int = 1) -> tf.Tensor:
    size = gradient.shape.num_elements()
    k = max(1, int(ratio * size))
    residual = tf.Variable(tf.zeros([size]), trainable=False)
    compensated = residual + tf.reshape(gradient, [-1])
    indices = tf.math.top_k(tf.abs(compensated), k, sorted=False).indices
    values = tf.gather(compensated, indices)
    result = tf.scatter_nd(indices[:, None], values, [size])
    update = residual.assign(compensated - result)
    if ranks > 1:
        messages = hvd.allgather(tf.stack([tf.bitcast(values, tf.int32), indices], axis=1))
        shares = tf.bitcast(messages[:, 0], tf.float32) / ranks
        result = tf.scatter_nd(messages[:, 1:], shares, [size])
    with tf.control_dependencies([update]):
        return tf.reshape(tf.identity(result), gradient.shape)
