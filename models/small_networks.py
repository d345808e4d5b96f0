"""The classifiers that are not tf-slim's: All-CNN, and a small network for digits.

All-CNN is TensorGraph's, after Springenberg et al., "Striving for Simplicity" (2015).
"""

import functools

import tensorflow.compat.v1 as tf

from gradwire.models.image_layers import ACTIVATIONS, ImageLayers
from gradwire.models.network_options import NetworkOptions
from gradwire.models.randomness import dropout
from gradwire.models.weights import INITIALIZERS, constant_weights, random_weights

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


def mnist_logits(images: tf.Tensor, options: NetworkOptions) -> tf.Tensor:
    """From NHWC images to float32 logits: two 5x5 convolutions with pooling, two dense layers."""
    layers = ImageLayers(
        "NHWC", ACTIVATIONS["relu"], INITIALIZERS["glorot_uniform"], options.precision
    )
    features = options.precision.cast(images)
    with tf.variable_scope("mnist"):
        for name, filters in (("conv1", 16), ("conv2", 32)):
            features = layers.halve(layers.convolve(features, name, options.filters(filters), 5))
        # A 1x1 convolution of one pixel is a dense layer.
        features = tf.reshape(features, [-1, 1, 1, features.shape[1:].num_elements()])
        features = layers.convolve(features, "hidden", options.filters(128), 1)
        features = dropout(features, options.dropout_rate, options.key, "mnist/hidden")
        logits = layers.convolve(features, "logits", options.num_classes, 1, activate=False)
    return tf.cast(tf.squeeze(logits, [1, 2]), tf.float32)
