"""Flows that act on each value, or on each position's channels, by itself."""

import math
from typing import Any, Callable, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.models.flow.base import (
    Flow,
    Pass,
    Result,
    Values,
    VarConfig,
    for_each_example,
    per_example,
    scoped,
)
from gradwire.models.flow.network import standardizing

_SMALLEST_GAIN = 1e-10
_MATRIX_NOISE = 0.001


class Sigmoid(Flow):
    def forward(self, x: tf.Tensor, **options: Any) -> Result:
        return tf.sigmoid(x), -per_example(tf.nn.softplus(x) + tf.nn.softplus(-x))

    def inverse(self, y: tf.Tensor, **options: Any) -> Result:
        above, below = tf.log(y), tf.log1p(-y)
        return above - below, -per_example(above + below)


class ImgProc(Flow):
    """logit(0.05 + 0.9 x / max_val). The margin keeps black and white finite."""

    def __init__(self, max_val: float = 256) -> None:
        self._slope = 0.9 / max_val

    def forward(self, x: tf.Tensor, **options: Any) -> Result:
        y, log_determinant = Sigmoid().inverse(0.05 + self._slope * x)
        return y, log_determinant + self._log_slope(x)

    def inverse(self, y: tf.Tensor, **options: Any) -> Result:
        shares, log_determinant = Sigmoid().forward(y)
        return (shares - 0.05) / self._slope, log_determinant - self._log_slope(y)

    def _log_slope(self, images: tf.Tensor) -> float:
        return int(images.shape[1:].num_elements()) * math.log(self._slope)


class Norm(Flow):
    """g x + b, with one g and b for each position and channel of each half."""

    def __init__(self) -> None:
        self._weights = scoped("norm", self._gain_and_bias)

    def forward(self, x: Values, **options: Any) -> Result:
        def half(values: tf.Tensor, number: int) -> Tuple[tf.Tensor, tf.Tensor]:
            gain, bias = self._weights(values, number, Pass(**options).vcfg)
            return values * gain + bias, tf.reduce_sum(tf.log(gain))

        return _on_each_half(half, x)

    def inverse(self, y: Values, **options: Any) -> Result:
        def half(values: tf.Tensor, number: int) -> Tuple[tf.Tensor, tf.Tensor]:
            gain, bias = self._weights(values, number, Pass(**options).vcfg._replace(init=False))
            return (values - bias) / gain, -tf.reduce_sum(tf.log(gain))

        return _on_each_half(half, y)

    def _gain_and_bias(self, x: tf.Tensor, half: int, vcfg: VarConfig) -> Tuple[Any, Any]:
        with tf.variable_scope(f"half_{half}"):
            gain = vcfg.weights("gain", x.shape[1:], tf.ones_initializer())
            bias = vcfg.weights("bias", x.shape[1:], tf.zeros_initializer())
        if vcfg.init:
            factor, shift = standardizing(x, [0], 1.0)
            gain, bias = gain.assign(factor), bias.assign(shift)
        return tf.maximum(gain, _SMALLEST_GAIN), bias


class Pointwise(Flow):
    """Multiplies each position's channels by a matrix, one for each half."""

    def __init__(self) -> None:
        self._matrix = scoped("pointwise", self._weights)

    def forward(self, x: Values, **options: Any) -> Result:
        return self._multiply(x, Pass(**options).vcfg, invert=False)

    def inverse(self, y: Values, **options: Any) -> Result:
        return self._multiply(y, Pass(**options).vcfg, invert=True)

    def _multiply(self, x: Values, vcfg: VarConfig, invert: bool) -> Result:
        def half(values: tf.Tensor, number: int) -> Tuple[tf.Tensor, tf.Tensor]:
            height, width, channels = values.shape.as_list()[1:]
            matrix = tf.cast(self._matrix(channels, number, vcfg), tf.float64)
            matrix = tf.linalg.inv(matrix) if invert else matrix
            rows = tf.matmul(tf.reshape(values, [-1, channels]), tf.cast(matrix, values.dtype))
            volume = height * width * tf.log(tf.abs(tf.linalg.det(matrix)))
            return tf.reshape(rows, [-1, height, width, channels]), volume

        return _on_each_half(half, x)

    def _weights(self, channels: int, half: int, vcfg: VarConfig) -> Any:
        def near_identity(shape: Any, dtype: Any, partition_info: Any = None) -> tf.Tensor:
            return np.eye(channels, dtype=np.float32) + tf.random.normal(shape, 0, _MATRIX_NOISE)

        with tf.variable_scope(f"half_{half}"):
            return vcfg.weights("matrix", [channels, channels], near_identity)


def _on_each_half(function: Callable[..., Tuple[tf.Tensor, tf.Tensor]], x: Values) -> Result:
    """`function` also gets the half's number. Whole images count as one half."""
    outputs, volumes = zip(*(function(half, at) for at, half in enumerate(tf.nest.flatten(x))))
    return tf.nest.pack_sequence_as(x, list(outputs)), for_each_example(tf.add_n(volumes), x)
