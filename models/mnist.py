"""A small convolutional network for digits."""

import tensorflow.compat.v1 as tf

from gradwire.models.activations import ACTIVATIONS
from gradwire.models.image_layers import ImageLayers
from gradwire.models.network_options import NetworkOptions
from gradwire.models.randomness import dropout
from gradwire.models.weights import INITIALIZERS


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
