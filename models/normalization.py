"""Ways to turn NHWC images with levels from 0 to 255 into a network's input, by name."""

from typing import Callable, Dict

import tensorflow.compat.v1 as tf

REACH = 16
"""No normalisation looks further than this many pixels from the one that it changes."""

_BLACK_OFFSET = 16.0  # Keeps the logarithm from amplifying the noise in shadows.
_CONTRAST_GAIN = 5.0  # Gives ordinary textures a deviation of the order of 1.


def local_contrast(images: tf.Tensor) -> tf.Tensor:
    """Log brightness relative to the surrounding square, which exposure hardly changes."""
    brightness = surroundings = tf.log(images + _BLACK_OFFSET)
    side = 2 * REACH + 1
    for window in ([side, 1], [1, side]):
        surroundings = tf.nn.avg_pool2d(surroundings, window, 1, "SAME")
    return _CONTRAST_GAIN * (brightness - surroundings)


NORMALIZATIONS: Dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "zero_centered": lambda images: images / 127.5 - 1,
    "zero_one": lambda images: images / 255,
    "local_contrast": local_contrast,
}
