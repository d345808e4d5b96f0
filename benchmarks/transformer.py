"""A small encoder in the manner of BERT, spelt out in primitive ops, on generated tokens."""

import math
from typing import Any, Dict

import numpy as np
import tensorflow.compat.v1 as tf

PARAMS = {"batch_size": 8, "width": 128}

_WORDS, _LENGTH, _HEADS, _LAYERS = 2000, 64, 4, 2


def input_fn(mode: str, params: Dict[str, Any]) -> tf.data.Dataset:
    tokens = np.random.RandomState(1).randint(_WORDS, size=[256, _LENGTH], dtype=np.int32)
    texts = tf.data.Dataset.from_tensor_slices(tokens).repeat(None if mode == "train" else 1)
    return texts.batch(params["batch_size"], drop_remainder=True)


def _normalized(x: tf.Tensor) -> tf.Tensor:
    with tf.variable_scope(None, "norm"):
        gain = tf.get_variable("gain", x.shape[-1:], initializer=tf.ones_initializer())
        bias = tf.get_variable("bias", x.shape[-1:], initializer=tf.zeros_initializer())
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keep_dims=True), bias, gain, 1e-12)


def _gelu(x: tf.Tensor) -> tf.Tensor:
    return (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) * 0.5 * x


def _attended(x: tf.Tensor, offsets: tf.Tensor, rate: float) -> tf.Tensor:
    width = int(x.shape[1])
    by_head = [-1, _LENGTH, _HEADS, width // _HEADS]
    queries, keys, values = (
        tf.transpose(tf.reshape(tf.layers.dense(x, width), by_head), [0, 2, 1, 3]) for _ in range(3)
    )
    scores = tf.matmul(queries, keys, transpose_b=True) / math.sqrt(by_head[3]) + offsets
    heads = tf.nn.dropout(tf.nn.softmax(scores), rate=rate) @ values
    return tf.layers.dense(tf.reshape(tf.transpose(heads, [0, 2, 1, 3]), [-1, width]), width)


def model_fn(features: tf.Tensor, mode: str, params: Dict[str, Any]) -> tf.estimator.EstimatorSpec:
    width, rate = params["width"], 0.1 if mode == "train" else 0.0
    x = tf.nn.embedding_lookup(tf.get_variable("words", [_WORDS, width]), features)
    x = _normalized(x + tf.get_variable("places", [_LENGTH, width]))
    x = tf.nn.dropout(tf.reshape(x, [-1, width]), rate=rate)
    offsets = -1e4 * tf.reshape(tf.cast(features < 0, tf.float32), [-1, 1, 1, _LENGTH])
    for _ in range(_LAYERS):
        x = _normalized(x + tf.nn.dropout(_attended(x, offsets, rate), rate=rate))
        inner = _gelu(tf.layers.dense(x, 4 * width))
        x = _normalized(x + tf.nn.dropout(tf.layers.dense(inner, width), rate=rate))
    logits = tf.layers.dense(x[::_LENGTH], 2)
    loss = tf.losses.sparse_softmax_cross_entropy(features[:, 0] % 2, logits)
    if mode != "train":
        return tf.estimator.EstimatorSpec(mode, {"logits": logits}, loss)
    step = tf.train.AdamOptimizer(1e-4).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)
