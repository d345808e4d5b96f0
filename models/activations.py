"""Activation functions by name. Each takes a tensor and the index of its channel axis."""

import functools
from typing import Callable, Dict

import tensorflow.compat.v1 as tf

from gradwire.models.weights import random_weights

Activation = Callable[[tf.Tensor, int], tf.Tensor]


def _prelu(inputs: tf.Tensor, channel_axis: int, shared: bool) -> tf.Tensor:
    """max(x, sigmoid(alpha) * x), with one learned alpha for the layer or for each channel."""
    count = 1 if shared else int(inputs.shape[channel_axis])
    alpha = random_weights(
        "alpha", [count], functools.partial(tf.truncated_normal_initializer, -1.0, 0.2)
    )
    shape = [1] * inputs.shape.ndims
    shape[channel_axis] = count
    slope = tf.cast(tf.reshape(tf.sigmoid(alpha), shape), inputs.dtype)
    return tf.maximum(inputs, slope * inputs)


ACTIVATIONS: Dict[str, Activation] = {
    "relu": lambda inputs, _: tf.nn.relu(inputs),
    "leaky_relu": lambda inputs, _: tf.nn.leaky_relu(inputs, alpha=0.2),
    "elu": lambda inputs, _: tf.nn.elu(inputs),
    "selu": lambda inputs, _: tf.nn.selu(inputs),
    "crelu": lambda inputs, axis: tf.nn.crelu(inputs, axis=axis),
    "prelu_shared": functools.partial(_prelu, shared=True),
    "prelu_not_shared": functools.partial(_prelu, shared=False),
}
