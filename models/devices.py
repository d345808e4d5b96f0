"""What a network must know about the hardware in order to choose its kernels."""

import tensorflow.compat.v1 as tf


def has_gpu() -> bool:
    """Whether TensorFlow can use a GPU in this process. Asking allocates nothing on it."""
    return bool(tf.config.experimental.get_visible_devices("GPU"))
