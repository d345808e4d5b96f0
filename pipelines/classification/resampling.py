"""Crops, resizes, tints and flips a record in one call, decoding no more of a JPEG than it must."""

import contextlib
import functools
from typing import Callable, Optional

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.pipelines.classification.colours import Tint
from gradwire.pipelines.classification.decoding import is_jpeg, read_header, record_pixels
from gradwire.pipelines.classification.labelled import Record
from gradwire.pipelines.classification.windows import Window
from gradwire.pipelines.private_graph import as_function, private_session

# A JPEG decoder can shrink by these factors, and does less work for it.
_RATIOS = (8, 4, 2)
# A product with 3 columns leaves the vector units idle, so several pixels make one row.
_PIXELS_PER_ROW = (8, 10, 9, 7, 11, 13, 5, 4, 3, 2, 1)
_UINT8 = np.dtype(np.uint8)


def resample(
    record: Record,
    choose_window: Callable[[int, int], Window],
    size: int,
    channels: int,
    flip: bool,
    tint: Optional[Tint],
) -> np.ndarray:
    """The window that is chosen from the image's height and width, as [size, size, channels]."""
    content, tints = record.image, tint is not None
    header = read_header(content) if isinstance(content, bytes) and is_jpeg(content) else None
    if header and header.is_plain:
        window = choose_window(*header.shape[:2])
        shorter = min(window.height, window.width)
        ratio = next((ratio for ratio in _RATIOS if shorter >= ratio * size), 1)
        inputs = np.array(content, object), np.array(window.shrunk(ratio), np.int32)
        # Pillow either reads what TensorFlow refuses, or says what is wrong with it.
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            return _resampler(size, channels, _UINT8, ratio, tints)(flip, tint, *inputs)
    pixels = record_pixels(record, channels)
    top, left, height, width = choose_window(*pixels.shape[:2])
    crop = np.ascontiguousarray(pixels[top : top + height, left : left + width])
    return _resampler(size, channels, crop.dtype, None, tints)(flip, tint, crop)


class _Resampler:
    """With a `jpeg_ratio` its inputs are a file and a window; without, the window's pixels."""

    def __init__(
        self, size: int, channels: int, dtype: np.dtype, jpeg_ratio: Optional[int], tints: bool
    ) -> None:
        per_row = next(count for count in _PIXELS_PER_ROW if size * size % count == 0)
        self._blocks = np.eye(per_row, dtype=np.float32)[:, None, :, None]
        width = channels * per_row
        self._channels, self._width = channels, width
        is_bytes = dtype == np.uint8
        # The cast to uint8 rounds down.
        self._white, self._rounding = (255.0, 0.5) if is_bytes else (1.0, 0.0)
        with tf.Graph().as_default() as graph:
            if jpeg_ratio:
                inputs = [tf.placeholder(tf.string, []), tf.placeholder(tf.int32, [4])]
                crop = tf.image.decode_and_crop_jpeg(*inputs, channels, jpeg_ratio)
            else:
                crop = tf.placeholder(dtype, [None, None, channels])
                inputs = [crop]
            pixels = tf.image.resize_bilinear(
                tf.expand_dims(crop, 0), [size, size], half_pixel_centers=True
            )
            if tints:
                mix = tf.placeholder(tf.float32, [width, width])
                offset = tf.placeholder(tf.float32, [width])
                inputs += [mix, offset]
                # TensorFlow fuses the product, the bias and the ReLU into one pass.
                pixels = tf.nn.bias_add(tf.matmul(tf.reshape(pixels, [-1, width]), mix), offset)
                if is_bytes:
                    pixels = tf.minimum(tf.nn.relu(pixels), 255.0)
            elif is_bytes:
                pixels += self._rounding
            image = tf.reshape(tf.cast(pixels, dtype), [size, size, channels])
            outputs = image, tf.reverse(image, [1])
        session = private_session(graph)
        self._functions = [as_function(session, inputs, [output]) for output in outputs]

    def __call__(self, flip: bool, tint: Optional[Tint], *inputs: np.ndarray) -> np.ndarray:
        if tint is not None:
            mix = self._blocks * (tint.mix[:, None, :] if self._channels == 3 else 1)
            offset = self._white * tint.brightness + self._rounding
            inputs += (mix.reshape(self._width, -1), np.full(self._width, offset, np.float32))
        return self._functions[flip](*inputs)[0]


_resampler = functools.lru_cache(maxsize=None)(_Resampler)
