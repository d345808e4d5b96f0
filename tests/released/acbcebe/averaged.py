"""A user's Estimator with a shuffled input, dropout, batch normalisation and a swapping saver."""

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.contrib.opt import MovingAverageOptimizer

import gradwire.estimators

PARAMS = {"steps": 6, "batch_size": 4, "learning_rate": 0.05}


def input_fn(mode, params):
    points = np.random.RandomState(mode == "train").randn(40, 5).astype(np.float32)
    data = tf.data.Dataset.from_tensor_slices((points, points[:, :1] - points[:, 1:2]))
    return (data.shuffle(40).repeat() if mode == "train" else data).batch(params["batch_size"])


def model_fn(features, labels, mode, params):
    hidden = tf.layers.dense(features, 6, use_bias=False)
    hidden = tf.layers.batch_normalization(hidden, momentum=0.8, training=mode == "train")
    guess = tf.layers.dense(tf.layers.dropout(hidden, 0.2, training=mode == "train"), 1)
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"guess": guess})
    loss = tf.losses.mean_squared_error(labels, guess)
    if mode == "eval":
        return tf.estimator.EstimatorSpec(mode, loss=loss)
    descent = tf.train.MomentumOptimizer(params["learning_rate"], 0.5)
    optimizer = MovingAverageOptimizer(descent, average_decay=0.7)
    train_op = gradwire.estimators.minimize(optimizer, loss, params)
    scaffold = tf.train.Scaffold(saver=optimizer.swapping_saver())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, scaffold=scaffold)
