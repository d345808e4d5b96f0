"""Writes small Estimators, as a user would, with the changes that a test needs."""

import textwrap

from gradwire.collectives.group import Group
from tests.graph_helpers import from_all_ranks

# The weight rises by `learning_rate` in each step, whatever the data, and `nearness` peaks at 3.
PLAIN = """
import tensorflow.compat.v1 as tf
import gradwire.estimators

PARAMS = {"steps": 4, "batch_size": 2, "learning_rate": 1.0, "count": 24, "name": None}
METRICS = {"nearness": "max"}

def input_fn(mode, params):
    numbers = tf.data.Dataset.range(params["count"]).map(lambda x: tf.cast(x, tf.float32))
    return numbers.map(lambda x: ({"x": x}, x)).batch(params["batch_size"])

def model_fn(features, labels, mode, params):
    weight = tf.get_variable("weight", initializer=0.0)
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"y": weight * features["x"]})
    loss = -weight + 0 * tf.reduce_sum(labels)
    if mode == "eval":
        metrics = {"nearness": tf.metrics.mean(-abs(weight - 3)), "x": tf.metrics.mean(labels)}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    optimizer = tf.train.GradientDescentOptimizer(params["learning_rate"])
    train_op = gradwire.estimators.minimize(optimizer, loss, params)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
"""

# Each step then shifts the weight by a digit and adds the mean of its examples.
RECORDING = ("loss = -weight", "loss = -weight * tf.stop_gradient(weight + tf.reduce_mean(labels))")


def write_model(folder, *changes, more="", name="plain.py"):
    """Every rank calls it. Returns the flags of a job with that model."""
    text = PLAIN + textwrap.dedent(more)
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    if Group().rank == 0:
        (folder / name).write_text(text)
    from_all_ranks(None)
    return "--model", folder / name, "--model-dir", folder / "job"
