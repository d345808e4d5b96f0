"""U-Nets whose way down is three stages of a ResNet (He et al., 2016).

The encoder's variables are named, and its strides padded, as in PyTorch, so that it can start from
weights that were published for that.
"""

import functools
from typing import List, NamedTuple, Optional

import tensorflow.compat.v1 as tf

from gradwire.models.image_layers import double_sides
from gradwire.models.normalization import local_mean
from gradwire.models.precision import FLOAT32, Precision
from gradwire.models.weights import constant_weights, random_weights

CONTEXT = 160
"""Pixels this far outside a block aligned to 16 no longer affect its outputs."""

STAGES = ("layer1", "layer2", "layer3")


class Encoder(NamedTuple):
    width: int
    """Of the stem and the first stage. Each further stage doubles it."""

    blocks: int
    stem_side: int

    deviation: float
    """Of the first kernels. Under batch normalisation it only sets how fast they turn, and the
    decoder's should turn as slowly as the published ones, which are large."""

    sees_detail: bool
    """Whether it also gets the image less its local mean. Random filters otherwise all measure
    brightness, and take thousands of steps to find faint defects."""


PRETRAINED, SMALL = "resnet18", "resnet8"
VARIANTS = {PRETRAINED: Encoder(64, 2, 7, 0.2, False), SMALL: Encoder(32, 1, 5, 0.1, True)}

_DECODER_WIDTHS = (16, 32, 64, 96)  # At a half of the image's side, a quarter, and so on.
_EPSILON, _MOMENTUM = 1e-5, 0.98
_DETAIL_REACH = 8
_FIRST_LOGIT = -3.0  # Defects are rare, and a network that starts so need not learn it.
# A sparsifier rarely sends the last layer's few weights, which then never grow to be confident.
_GAIN = 4.0


class ResNetUNet(NamedTuple):
    """Takes NHWC images whose sides 16 divides."""

    encoder: Encoder

    steps: Optional[tf.Tensor]
    """In training, how many have been taken, as a float. None outside of it."""

    precision: Precision = FLOAT32

    def logits(self, images: tf.Tensor, channels: int) -> tf.Tensor:
        """One for each pixel and channel."""
        features, net, cast = self.encode(images), None, self.precision.cast
        for level in reversed(range(len(features))):
            with tf.variable_scope(f"decoder/level{level}"):
                width = _DECODER_WIDTHS[level]
                side = self._convolve(features[level], "side", "side_bn", width, 1)
                net = tf.nn.relu(side if net is None else side + double_sides(net))
                net = tf.nn.relu(self._convolve(net, "conv", "bn", width, 3))
                if level:
                    net = self._convolve(net, "up", "up_bn", _DECODER_WIDTHS[level - 1], 1)
        # Each place gives the logits of its four pixels, which spares a level at full size.
        with tf.variable_scope("output"):
            kernel = _normal_weights(
                "kernel", [3, 3, _DECODER_WIDTHS[0], 4 * channels], 0.05 / _GAIN
            )
            bias = constant_weights("bias", [4 * channels], _FIRST_LOGIT / _GAIN)
        net = tf.nn.bias_add(tf.nn.conv2d(net, cast(kernel), 1, "SAME"), cast(bias))
        return _GAIN * tf.depth_to_space(net, 2)

    def encode(self, images: tf.Tensor) -> List[tf.Tensor]:
        """The features at a half, a quarter, an eighth and a sixteenth of the side."""
        width, blocks, stem_side, _, sees_detail = self.encoder
        if sees_detail:  # The parts' borders would otherwise outweigh all else.
            detail = 2 * tf.tanh(2 * (images - local_mean(images, _DETAIL_REACH)))
            images = tf.concat([images / 4, detail], -1)
        with tf.variable_scope("encoder"):
            features = [tf.nn.relu(self._convolve(images, "conv1", "bn1", width, stem_side, 2))]
            # No value is below 0, so a border of zeros changes no maximum.
            net = tf.nn.max_pool2d(_padded(features[0], 1), 3, 2, "VALID")
            for depth, name in enumerate(STAGES):
                for block in range(blocks):
                    with tf.variable_scope(f"{name}/{block}"):
                        net = self._residual_block(net, width << depth)
                features.append(net)
        return features

    def _residual_block(self, inputs: tf.Tensor, width: int) -> tf.Tensor:
        stride = 1 if int(inputs.shape[-1]) == width else 2
        net = tf.nn.relu(self._convolve(inputs, "conv1", "bn1", width, 3, stride))
        net = self._convolve(net, "conv2", "bn2", width, 3)
        if stride > 1:
            inputs = self._convolve(inputs, "downsample/0", "downsample/1", width, 1, stride)
        return tf.nn.relu(net + inputs)

    def _convolve(
        self, inputs: tf.Tensor, name: str, norm: str, width: int, side: int, stride: int = 1
    ) -> tf.Tensor:
        """With batch normalisation, which outside of training is folded into the kernel."""
        cast, shape = self.precision.cast, [side, side, int(inputs.shape[-1]), width]
        kernel = _normal_weights(f"{name}/kernel", shape, self.encoder.deviation)
        with tf.variable_scope(norm):
            gamma = constant_weights("gamma", [width], 1)
            beta = constant_weights("beta", [width], 0)
            mean = constant_weights("moving_mean", [width], 0, trainable=False)
            variance = constant_weights("moving_variance", [width], 1, trainable=False)

        def convolved(weights: tf.Tensor) -> tf.Tensor:
            if stride == 1:
                return tf.nn.conv2d(inputs, cast(weights), 1, "SAME")
            return tf.nn.conv2d(_padded(inputs, side // 2), cast(weights), stride, "VALID")

        if self.steps is None:
            scale = gamma * tf.rsqrt(variance + _EPSILON)
            return cast(tf.nn.bias_add(convolved(kernel * scale), cast(beta - mean * scale)))
        outputs, *seen = tf.nn.fused_batch_norm(convolved(kernel), gamma, beta, epsilon=_EPSILON)
        # Like Adam's correction: the first averages are arbitrary, and a short job would keep them.
        share = tf.maximum(1 - _MOMENTUM, 1 / (self.steps + 1))
        for average, value in zip((mean, variance), seen):
            update = average.assign_sub(share * (average - value), read_value=False)
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
        return cast(outputs)


def _normal_weights(name: str, shape: List[int], deviation: float) -> tf.Variable:
    return random_weights(
        name, shape, functools.partial(tf.random_normal_initializer, 0, deviation)
    )


def _padded(images: tf.Tensor, border: int) -> tf.Tensor:
    """Above and to the left. At stride 2, an even side needs one pixel less at its end."""
    both = [border, max(border - 1, 0)]
    return tf.pad(images, [[0, 0], both, both, [0, 0]]) if border else images
