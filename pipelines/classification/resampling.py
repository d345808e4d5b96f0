"""Crops, resizes, tints and flips a record in one call, decoding no more of a JPEG than it must."""

import contextlib
import functools
from typing import Callable, Optional

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.compat import as_function
from gradwire.graphs import private_session
from gradwire.pipelines.classification.colours import Tint
from gradwire.pipelines.classification.decoding import is_jpeg, read_header, record_pixels
from gradwire.pipelines.classification.labelled import StoredExample
from gradwire.pipelines.classification.windows import Window

# A JPEG decoder can shrink by these factors, and does less work for it.
_RATIOS = (8, 4, 2)
_UINT8 = np.dtype(np.uint8)


def resample(
    size: int,
    channels: int,
    record: StoredExample,
    choose_window: Callable[[int, int], Window],
    flip: bool = False,
    tint: Optional[Tint] = None,
) -> np.ndarray:
    """The window that is chosen from the image's height and width, as [size, size, channels]."""
    content = record.image
    header = read_header(content) if isinstance(content, bytes) and is_jpeg(content) else None
    if header and header.is_plain:
        window = choose_window(*header.shape[:2])
        shorter = min(window.height, window.width)
        ratio = next((ratio for ratio in _RATIOS if shorter >= ratio * size), 1)
        inputs = np.array(content, object), np.array(window.shrunk(ratio), np.int32)
        # Pillow either reads what TensorFlow refuses, or says what is wrong with it.
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            return _resampler(size, channels, _UINT8, ratio)(flip, tint, *inputs)
    pixels = record_pixels(record, channels)
    top, left, height, width = choose_window(*pixels.shape[:2])
    crop = np.ascontiguousarray(pixels[top : top + height, left : left + width])
    return _resampler(size, channels, crop.dtype, None)(flip, tint, crop)


@functools.lru_cache(maxsize=None)
def _resampler(
    size: int, channels: int, dtype: np.dtype, jpeg_ratio: Optional[int]
) -> Callable[..., np.ndarray]:
    """With a `jpeg_ratio` its inputs are a file and a window; without, the window's pixels."""
    with tf.Graph().as_default() as graph:
        if jpeg_ratio:
            fed = [tf.placeholder(tf.string, []), tf.placeholder(tf.int32, [4])]
            crop = tf.image.decode_and_crop_jpeg(*fed, channels, jpeg_ratio)
        else:
            crop = tf.placeholder(dtype, [None, None, channels])
            fed = [crop]
        flip_and_tint = [tf.placeholder(tf.bool, []), tf.placeholder(tf.float32, [4, 3])]
        image = cc_ops.load().gradwire_resample(crop, *flip_and_tint, size=size)
    function = as_function(private_session(graph), [*fed, *flip_and_tint], [image])
    white = 255.0 if dtype == np.uint8 else 1.0

    def run(flip: bool, tint: Optional[Tint], *inputs: np.ndarray) -> np.ndarray:
        rows = np.eye(4, 3, dtype=np.float32)
        if tint is not None:
            rows[3] = white * tint.brightness
            if channels == 3:
                rows[:3] = tint.mix
        return function(*inputs, np.array(flip), rows)[0]

    return run
