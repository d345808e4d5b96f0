"""From a stored record to pixels."""

import functools
from typing import NamedTuple, Optional, Tuple

import numpy as np
from PIL import Image

from gradwire.errors import DataError
from gradwire.pipelines.classification.labelled import StoredExample
from gradwire.pipelines.io import image_files
from gradwire.pipelines.io.image_cache import image_cache

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The shares of red, green and blue in grey (ITU-R BT.601)."""

_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_PNG_START, _PNG_DEPTH_OFFSET = b"\x89PNG", 24
_PNG_TURN_CHUNKS = (b"eXIf", b"Xtexif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_UPRIGHT, _SIDEWAYS = 1, range(5, 9)


def record_pixels(record: StoredExample, channels: int) -> np.ndarray:
    """The whole upright image, [height, width, channels]. It may be shared: do not change it."""
    image = record.image
    if isinstance(image, bytes):
        decode = functools.partial(image_files.read_image, record.place, channels, image)
        return image_cache().get(decode, channels, image) if record.recurs else decode()
    if image.shape[2] == channels:
        return image
    if channels == 3:
        return image.repeat(3, axis=2)
    grey = (image * LUMA).sum(axis=2, keepdims=True)
    return np.rint(grey).astype(np.uint8) if image.dtype == np.uint8 else grey


class Header(NamedTuple):
    """What an image file says before it is decoded."""

    shape: Tuple[int, int, int]
    """Upright, with 1 channel if it is grey and 3 otherwise."""

    is_plain: bool
    """Whether it is a JPEG or a PNG that TensorFlow decodes as `record_pixels` does."""


def read_header(content: bytes) -> Optional[Header]:
    """None if the file is at fault, which `record_pixels` then explains."""
    try:
        with image_files.stored_image("", content) as image:
            # Pillow decodes a whole PNG to look for its orientation.
            may_turn = image.format != "PNG" or any(word in content for word in _PNG_TURN_CHUNKS)
            turn = image_files.orientation(image) if may_turn else _UPRIGHT
            width, height = image.size[::-1] if turn in _SIDEWAYS else image.size
            mode = image.mode
    except DataError:
        return None
    # A decoder that stops below a crop would not notice that a JPEG's end is missing.
    is_whole_jpeg = is_jpeg(content) and content.endswith(_JPEG_END)
    is_8_bit_png = content.startswith(_PNG_START) and content[_PNG_DEPTH_OFFSET] == 8
    return Header(
        (height, width, 1 if Image.getmodebase(mode) == "L" and mode != "P" else 3),
        (is_whole_jpeg or is_8_bit_png) and mode in ("L", "RGB") and turn == _UPRIGHT,
    )


def is_jpeg(content: bytes) -> bool:
    return content.startswith(_JPEG_START)
