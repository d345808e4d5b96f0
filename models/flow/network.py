"""The layers of the networks inside couplings: gated convolutions, and gated attention."""

from typing import Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.models.flow.base import Pass, VarConfig
from gradwire.models.randomness import dropout

_KERNEL_DEVIATION = 0.05
_NORM_EPSILON = 1e-5
QUIET_SCALE = 0.1
"""The first deviation of what is added to a residual stream."""


def standardizing(x: tf.Tensor, axes: Sequence[int], scale: float) -> Tuple[tf.Tensor, tf.Tensor]:
    """The factor and the shift that give `x` a mean of 0 and a deviation of `scale`."""
    mean, variance = tf.nn.moments(tf.cast(x, tf.float32), list(axes))
    factor = scale * tf.rsqrt(variance + 1e-8)
    return factor, -mean * factor


def convolve(
    x: tf.Tensor, name: str, filters: int, side: int, vcfg: VarConfig, init_scale: float = 1.0
) -> tf.Tensor:
    cast = vcfg.precision.cast
    with tf.variable_scope(name):
        shape = [side, side, int(x.shape[3]), filters]
        kernel = vcfg.weights("kernel", shape, tf.random_normal_initializer(0, _KERNEL_DEVIATION))
        bias = vcfg.weights("bias", [filters], tf.zeros_initializer())
    if vcfg.init:
        unscaled = tf.nn.conv2d(tf.cast(x, tf.float32), kernel, 1, "SAME")
        factor, shift = standardizing(unscaled, [0, 1, 2], init_scale)
        kernel, bias = kernel.assign(kernel * factor), bias.assign(shift)
    return cast(tf.nn.bias_add(tf.nn.conv2d(cast(x), cast(kernel), 1, "SAME"), cast(bias)))


def gated_convolution(
    x: tf.Tensor, name: str, options: Pass, context: Optional[tf.Tensor] = None, last_side: int = 1
) -> tf.Tensor:
    filters, vcfg = int(x.shape[3]), options.vcfg
    with tf.variable_scope(name):
        hidden = convolve(_both_elus(x), "first", filters, 3, vcfg)
        if context is not None:
            hidden += convolve(_both_elus(context), "context", filters, 1, vcfg)
        return x + _gated_output(_both_elus(hidden), filters, last_side, options)


def gated_attention(
    x: tf.Tensor, name: str, positions: tf.Tensor, heads: int, options: Pass
) -> tf.Tensor:
    height, width, filters = x.shape.as_list()[1:]
    with tf.variable_scope(name):
        projected = convolve(x + positions, "project", 3 * filters, 1, options.vcfg)
        by_head = tf.reshape(projected, [-1, height * width, 3, heads, filters // heads])
        queries, keys, values = tf.unstack(tf.transpose(by_head, [2, 0, 3, 1, 4]))
        scores = tf.matmul(queries * (filters // heads) ** -0.5, keys, transpose_b=True)
        mixed = tf.transpose(tf.matmul(tf.nn.softmax(scores), values), [0, 2, 1, 3])
        return x + _gated_output(
            tf.reshape(mixed, [-1, height, width, filters]), filters, 1, options
        )


def layer_norm(x: tf.Tensor, name: str, vcfg: VarConfig) -> tf.Tensor:
    """Over the channels, in float32."""
    with tf.variable_scope(name):
        gain = vcfg.weights("gain", x.shape[3:], tf.ones_initializer())
        bias = vcfg.weights("bias", x.shape[3:], tf.zeros_initializer())
    x = tf.cast(x, tf.float32)
    centred = x - tf.reduce_mean(x, 3, keepdims=True)
    scale = tf.rsqrt(tf.reduce_mean(tf.square(centred), 3, keepdims=True) + _NORM_EPSILON)
    return vcfg.precision.cast(centred * scale * gain + bias)


def _both_elus(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.elu(tf.concat([x, -x], 3))


def _gated_output(x: tf.Tensor, filters: int, side: int, options: Pass) -> tf.Tensor:
    x = dropout(x, options.dropout_p, options.key, tf.get_variable_scope().name)
    values, gates = tf.split(
        convolve(x, "last", 2 * filters, side, options.vcfg, QUIET_SCALE), 2, 3
    )
    return values * tf.sigmoid(gates)
