"""The model of the benchmark of starts: 1,000 small variables, on generated data."""

from typing import Any, Dict

import tensorflow.compat.v1 as tf

PARAMS = {"steps": 20, "batch_size": 8}
_VARIABLES, _WIDTH = 1000, 16


def input_fn(params: Dict[str, Any]) -> tf.data.Dataset:
    return tf.data.Dataset.range(8 * params["steps"]).batch(1)


def model_fn(features: tf.Tensor, mode: str) -> tf.estimator.EstimatorSpec:
    total = tf.add_n([tf.get_variable(f"w{number}", [_WIDTH]) for number in range(_VARIABLES)])
    loss = tf.reduce_sum(tf.square(total - tf.sin(tf.cast(features, tf.float32))))
    if mode != tf.estimator.ModeKeys.TRAIN:
        return tf.estimator.EstimatorSpec(mode, loss=loss)
    train_op = tf.train.AdamOptimizer().minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
