"""TensorGraph's All-CNN, after Springenberg et al., "Striving for Simplicity" (2015)."""

import functools

import tensorflow.compat.v1 as tf

from gradwire.models.network_options import NetworkOptions
from gradwire.models.randomness import dropout
from gradwire.models.weights import constant_weights, random_weights

# Filters, kernel side and stride. A ninth layer has one 1x1 filter for each class.
_HIDDEN_LAYERS = (
    *((96, 3, 1), (96, 3, 1), (96, 3, 2)),
    *((192, 3, 1), (192, 3, 1), (192, 3, 2)),
    *((192, 3, 1), (192, 1, 1)),
)
_INITIALIZER = functools.partial(tf.random_normal_initializer, stddev=0.1)


def allcnn_logits(images: tf.Tensor, options: NetworkOptions) -> tf.Tensor:
    """From NHWC images to float32 logits. At full width, 10 classes take 1,370,910 parameters.

    Every convolution has a ReLU. Batch normalisation follows the odd ones, and dropout the even.
    """
    cast = options.precision.cast
    layers = [(options.filters(filters), side, stride) for filters, side, stride in _HIDDEN_LAYERS]
    features = cast(images)
    for number, (filters, side, stride) in enumerate([*layers, (options.num_classes, 1, 1)], 1):
        with tf.variable_scope(f"allcnn/conv{number}", use_resource=True) as scope:
            shape = [side, side, int(features.shape[-1]), filters]
            kernel = cast(random_weights("kernel", shape, _INITIALIZER))
            bias = cast(constant_weights("bias", [filters], 0))
            features = tf.nn.bias_add(tf.nn.conv2d(features, kernel, stride, "SAME"), bias)
            features = cast(tf.nn.relu(features))
            if number % 2:
                normalization = tf.layers.BatchNormalization(
                    momentum=options.batch_norm_momentum, epsilon=1e-3, name="batch_norm"
                )
                features = cast(normalization(features, training=options.training))
            else:
                features = dropout(features, options.dropout_rate, options.key, scope.name)
    return tf.reduce_mean(tf.cast(features, tf.float32), [1, 2])
