"""Convolution, activations, pooling and enlargement in either data format, on a CPU or a GPU."""

import dataclasses
import functools
from typing import Callable, Dict

import tensorflow.compat.v1 as tf

from gradwire.graphs import has_gpu
from gradwire.models.precision import Precision
from gradwire.models.weights import InitializerFactory, constant_weights, random_weights

Activation = Callable[[tf.Tensor, int], tf.Tensor]
"""Takes a tensor and the index of its channel axis."""

DATA_FORMATS = ("NHWC", "NCHW")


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


def convert_format(images: tf.Tensor, source: str, target: str) -> tf.Tensor:
    if source == target:
        return images
    return tf.transpose(images, [source.index(axis) for axis in target])


def mirror_to_multiple(images: tf.Tensor, multiple: int) -> tf.Tensor:
    """Extends NHWC images down and to the right by reflection, to sides that `multiple` divides.

    A border of zeros would be an edge that the network may take for a defect. `tf.pad` cannot
    reflect further than the image is long, so this gathers.
    """
    for axis in (1, 2):
        known = tf.dimension_value(images.shape[axis])
        if known is not None and known % multiple == 0:
            continue
        side = tf.shape(images)[axis] if known is None else known
        phase = tf.range(side + -side % multiple) % (2 * side)
        images = tf.gather(images, tf.minimum(phase, 2 * side - 1 - phase), axis=axis)
    return images


@dataclasses.dataclass(eq=False)
class ImageLayers:
    """Layers that share a data format, an activation, an initialiser and a precision."""

    data_format: str
    activation: Activation
    initializer: InitializerFactory
    precision: Precision

    def __post_init__(self) -> None:
        self._channel_axis = self.data_format.index("C")
        # TensorFlow's CPU kernels take NHWC only.
        self._kernel_format = "NCHW" if self.data_format == "NCHW" and has_gpu() else "NHWC"

    def convolve(
        self, inputs: tf.Tensor, name: str, filters: int, side: int, activate: bool = True
    ) -> tf.Tensor:
        """A `side` x `side` convolution with stride 1, SAME padding and a bias."""
        cast, layout = self.precision.cast, self._kernel_format
        with tf.variable_scope(name):
            shape = [side, side, int(inputs.shape[self._channel_axis]), filters]
            kernel = cast(random_weights("kernel", shape, self.initializer))
            bias = cast(constant_weights("bias", [filters], 0))
            outputs = self._run_in(
                layout,
                lambda images: tf.nn.bias_add(
                    tf.nn.conv2d(images, kernel, 1, "SAME", data_format=layout), bias, layout
                ),
                inputs,
            )
            return cast(self.activation(outputs, self._channel_axis) if activate else outputs)

    def halve(self, inputs: tf.Tensor) -> tf.Tensor:
        """2x2 max pooling."""
        layout = self._kernel_format
        return self._run_in(
            layout, lambda images: tf.nn.max_pool2d(images, 2, 2, "VALID", layout), inputs
        )

    def double(self, inputs: tf.Tensor) -> tf.Tensor:
        """Nearest-neighbour enlargement to twice the height and width."""
        return self._run_in("NHWC", double_sides, inputs)

    def join(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return tf.concat([first, second], self._channel_axis)

    def _run_in(
        self, layout: str, operation: Callable[[tf.Tensor], tf.Tensor], inputs: tf.Tensor
    ) -> tf.Tensor:
        outputs = operation(convert_format(inputs, self.data_format, layout))
        return convert_format(outputs, layout, self.data_format)


def double_sides(images: tf.Tensor) -> tf.Tensor:
    sides = images.shape[1:3]
    size = [2 * int(side) for side in sides] if sides.is_fully_defined() else None
    return tf.image.resize_nearest_neighbor(images, size or 2 * tf.shape(images)[1:3])
