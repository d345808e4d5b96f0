"""Crops, resizes, tints and flips a record, decoding no more of a JPEG than it must."""

import contextlib
import functools
import hashlib
from typing import Callable, Dict, List, Optional, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.compat import as_function
from gradwire.graphs import private_session
from gradwire.pipelines.classification.colours import Tint
from gradwire.pipelines.classification.decoding import Header, is_jpeg, read_header, record_pixels
from gradwire.pipelines.classification.labelled import StoredExample
from gradwire.pipelines.classification.windows import Window, whole
from gradwire.pipelines.io.image_cache import image_cache

# A JPEG decoder can shrink by these factors, and does less work for it.
_RATIOS = (8, 4, 2)
_MARGIN = 4
_KEY_BYTES, _MOST_HEADERS = 2048, 50_000

_headers: Dict[bytes, Optional[Header]] = {}


def resample(
    size: int,
    channels: int,
    record: StoredExample,
    choose_window: Callable[[int, int], Window],
    flip: bool = False,
    tint: Optional[Tint] = None,
) -> np.ndarray:
    """The window that is chosen from the image's height and width, as [size, size, channels]."""
    content, crop = record.image, None
    jpeg = _Jpeg(record.place, content) if isinstance(content, bytes) and is_jpeg(content) else None
    header = jpeg and jpeg.header()
    if jpeg and header and header.is_plain:
        window = choose_window(*header.shape[:2])
        ratio = next((one for one in _RATIOS if min(window[2:]) >= one * size), 1)
        shape = (*(-(-side // ratio) for side in header.shape[:2]), channels)
        # Pillow either reads what TensorFlow refuses, or says what is wrong with it.
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            crop = jpeg.crop(shape, ratio, window.shrunk(ratio), record.recurs)
    if crop is None:
        pixels = record_pixels(record, channels)
        crop = _cut(pixels, choose_window(*pixels.shape[:2]))
    rows = np.eye(4, 3, dtype=np.float32)
    if tint is not None:
        rows[3] = (255.0 if crop.dtype == np.uint8 else 1.0) * tint.brightness
        if channels == 3:
            rows[:3] = tint.mix
    return _resampler(size, crop.dtype)(np.ascontiguousarray(crop), np.array(flip), rows)[0]


class _Jpeg:
    def __init__(self, place: str, content: bytes) -> None:
        self._content = content
        # A digest of all of it would take a tenth of a hit's time.
        self._key = hashlib.sha1(
            ascii([place, len(content)]).encode() + content[:_KEY_BYTES] + content[-_KEY_BYTES:]
        ).digest()

    def header(self) -> Optional[Header]:
        header = _headers.get(self._key) or read_header(self._content)
        if len(_headers) < _MOST_HEADERS:
            _headers[self._key] = header
        return header

    def crop(self, shape: Tuple[int, ...], ratio: int, window: Window, recurs: bool) -> np.ndarray:
        """`shape` and `window` are those of the image, shrunk by `ratio`."""
        height, width, channels = shape

        def decoded(part: Window) -> np.ndarray:
            inputs = np.array(self._content, object), np.array(part, np.int32)
            return _decoder(channels, ratio)(*inputs)[0]

        if recurs:
            cache, key = image_cache(), (self._key, channels, ratio)
            with contextlib.suppress(tf.errors.InvalidArgumentError):  # The window may be whole.
                decode = functools.partial(decoded, whole(height, width))
                pixels = cache.get(decode, *key) if cache.has_room else cache.find(*key)
                if pixels is not None:
                    return _cut(pixels, window)
        # The decoder blends colours with the next column, and must do so as it does for the cache.
        left, right = max(0, window.left - _MARGIN), window.left + window.width + _MARGIN
        wider = decoded(window._replace(left=left, width=min(width, right) - left))
        return _cut(wider, window._replace(top=0, left=window.left - left))


def _cut(pixels: np.ndarray, window: Window) -> np.ndarray:
    top, left, height, width = window
    return pixels[top : top + height, left : left + width]


@functools.lru_cache(maxsize=None)
def _decoder(channels: int, ratio: int) -> Callable[..., List[np.ndarray]]:
    with tf.Graph().as_default() as graph:
        fed = [tf.placeholder(tf.string, []), tf.placeholder(tf.int32, [4])]
        crop = tf.image.decode_and_crop_jpeg(*fed, channels, ratio)
    return as_function(private_session(graph), fed, [crop])


@functools.lru_cache(maxsize=None)
def _resampler(size: int, dtype: np.dtype) -> Callable[..., List[np.ndarray]]:
    with tf.Graph().as_default() as graph:
        fed = [tf.placeholder(each) for each in (dtype, tf.bool, tf.float32)]
        image = cc_ops.load().gradwire_resample(*fed, size=size)
    return as_function(private_session(graph), fed, [image])
