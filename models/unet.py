"""NVIDIA's industrial U-Net, after Ronneberger et al. (2015), for images of any size."""

from typing import Dict, NamedTuple, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.models.image_layers import ImageLayers

SIZE_MULTIPLE = 16
"""The four poolings need sides that this divides."""

CONTEXT = 112
"""Pixels this far outside a block aligned to `SIZE_MULTIPLE` no longer affect its outputs."""


class Widths(NamedTuple):
    """The filter counts of a variant."""

    down: Sequence[int]
    """Of both convolutions of each block, before its skip is taken and it is pooled."""

    up: Sequence[Tuple[int, int, int]]
    """Of two convolutions and the one after the enlargement, from the bottleneck on."""

    output: int


VARIANTS: Dict[str, Widths] = {
    "tinyUNet": Widths(
        down=(32, 32, 64, 128),
        up=((256, 256, 128), (128, 64, 64), (64, 32, 32), (32, 16, 16)),
        output=32,
    ),
    "original": Widths(
        down=(64, 128, 256, 512),
        up=((1024, 1024, 512), (512, 256, 256), (256, 128, 128), (128, 64, 64)),
        output=64,
    ),
}


def unet_logits(
    images: tf.Tensor, layers: ImageLayers, widths: Widths, output_channels: int
) -> tf.Tensor:
    """One logit per pixel and output channel. `SIZE_MULTIPLE` must divide the images' sides."""

    def convolve_twice(inputs: tf.Tensor, first: int, second: int) -> tf.Tensor:
        return layers.convolve(layers.convolve(inputs, "conv_1", first, 3), "conv_2", second, 3)

    net, skips = images, []
    for depth, filters in enumerate(widths.down):
        with tf.variable_scope(f"down_{depth}" if depth else "input"):
            skips.append(convolve_twice(net, filters, filters))
            net = layers.halve(skips[-1])
    for depth, (first, second, enlarged) in enumerate(widths.up):
        with tf.variable_scope(f"up_{depth}" if depth else "bottleneck"):
            net = layers.double(convolve_twice(net, first, second))
            net = layers.join(layers.convolve(net, "enlarge", enlarged, 2), skips.pop())
    with tf.variable_scope("output"):
        net = convolve_twice(net, widths.output, widths.output)
        return layers.convolve(net, "logits", output_channels, 1, activate=False)
