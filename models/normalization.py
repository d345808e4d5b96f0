"""Ways to turn NHWC images with levels from 0 to 255 into a network's input, by name."""

from typing import Callable, Dict, Optional

import tensorflow.compat.v1 as tf

REACH = 16
"""No normalisation looks further than this many pixels from the one that it changes."""

Z_SCORE = "z_score"

_LEAST_DEVIATION = 1.0  # A blank image has none.
_BLACK_OFFSET = 16.0  # Keeps the logarithm from amplifying the noise in shadows.
_CONTRAST_GAIN = 5.0  # Gives ordinary textures a deviation of the order of 1.


def local_contrast(images: tf.Tensor) -> tf.Tensor:
    """Log brightness relative to the surrounding square, which exposure hardly changes."""
    brightness = tf.log(images + _BLACK_OFFSET)
    return _CONTRAST_GAIN * (brightness - local_mean(brightness, REACH))


def local_mean(images: tf.Tensor, reach: int) -> tf.Tensor:
    for window in ([2 * reach + 1, 1], [1, 2 * reach + 1]):
        images = tf.nn.avg_pool2d(images, window, 1, "SAME")
    return images


NORMALIZATIONS: Dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "zero_centered": lambda images: images / 127.5 - 1,
    "zero_one": lambda images: images / 255,
    "local_contrast": local_contrast,
}


def moments_of(images: tf.Tensor) -> tf.Tensor:
    """[images, 2]: each one's mean and deviation, over all its channels."""
    mean, variance = tf.nn.moments(tf.cast(images, tf.float64), [1, 2, 3])
    return tf.cast(tf.stack([mean, tf.sqrt(variance)], 1), tf.float32)


def normalize(name: str, images: tf.Tensor, moments: Optional[tf.Tensor]) -> tf.Tensor:
    """A z-score takes the `moments` of the whole images, of which these may be parts."""
    if name != Z_SCORE:
        return NORMALIZATIONS[name](images)
    mean, deviation = tf.unstack(tf.reshape(moments, [-1, 1, 1, 1, 2]), axis=-1)
    return (images - mean) / tf.maximum(deviation, _LEAST_DEVIATION)
