"""Cuts a window out of a record and resizes it, decoding no more of a JPEG than it must."""

import contextlib
import functools
from typing import Any, Callable, List

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.pipelines.classification.decoding import plain_jpeg_size, record_pixels
from gradwire.pipelines.classification.labelled import Record
from gradwire.pipelines.classification.windows import Window
from gradwire.pipelines.private_graph import as_function, private_session

# A JPEG decoder can shrink by these factors, and does less work for it.
_RATIOS = (8, 4, 2, 1)


def resample(
    record: Record, choose_window: Callable[[int, int], Window], size: int, channels: int
) -> np.ndarray:
    """The window chosen from the image's height and width, as float32 [size, size, channels].

    Values keep the record's units: up to 255 for uint8, and up to 1 for float32.
    """
    stored_size = plain_jpeg_size(record.image) if isinstance(record.image, bytes) else None
    if stored_size:
        window = choose_window(*stored_size)
        shorter = min(window.height, window.width)
        ratio = next((ratio for ratio in _RATIOS if shorter >= ratio * size), 1)
        # Pillow either reads what TensorFlow refuses, or says what is wrong with it.
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            return _jpeg_resizer(size, channels, ratio)(
                np.array(record.image, object), np.array(window, np.int32) // ratio
            )[0][0]
    pixels = record_pixels(record, channels)
    top, left, height, width = choose_window(*pixels.shape[:2])
    crop = np.ascontiguousarray(pixels[None, top : top + height, left : left + width])
    return _pixel_resizer(size, crop.dtype)(crop)[0][0]


@functools.lru_cache(maxsize=None)
def _jpeg_resizer(size: int, channels: int, ratio: int) -> Callable[..., List[Any]]:
    with tf.Graph().as_default() as graph:
        content, window = tf.placeholder(tf.string, []), tf.placeholder(tf.int32, [4])
        crop = tf.image.decode_and_crop_jpeg(content, window, channels, ratio)
        resized = _resize(tf.expand_dims(crop, 0), size)
    return as_function(private_session(graph), [content, window], [resized])


@functools.lru_cache(maxsize=None)
def _pixel_resizer(size: int, dtype: np.dtype) -> Callable[..., List[Any]]:
    with tf.Graph().as_default() as graph:
        images = tf.placeholder(dtype, [1, None, None, None])
        resized = _resize(images, size)
    return as_function(private_session(graph), [images], [resized])


def _resize(images: tf.Tensor, size: int) -> tf.Tensor:
    return tf.image.resize_bilinear(images, [size, size], half_pixel_centers=True)
