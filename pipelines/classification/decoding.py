"""From a stored record to pixels."""

import io
from typing import Optional, Tuple

import numpy as np
from PIL import Image

from gradwire.pipelines import image_files
from gradwire.pipelines.classification.labelled import Record

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The shares of red, green and blue in grey (ITU-R BT.601)."""

_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_ORIENTATION_TAG, _UPRIGHT = 0x0112, 1


def record_pixels(record: Record, channels: int) -> np.ndarray:
    """The whole upright image, [height, width, channels]. It may be the source's own array."""
    image = record.image
    if isinstance(image, bytes):
        opened = image_files.open_image(record.place, image)
        return image_files.image_pixels(opened, channels, record.place)
    if image.shape[2] == channels:
        return image
    if channels == 3:
        return image.repeat(3, axis=2)
    grey = (image * LUMA).sum(axis=2, keepdims=True)
    return np.rint(grey).astype(np.uint8) if image.dtype == np.uint8 else grey


def plain_jpeg_size(content: bytes) -> Optional[Tuple[int, int]]:
    """The height and width of a JPEG that TensorFlow decodes as Pillow does, or else None.

    Such a file is upright, grey or RGB, within the size limit, and has its end marker: a decoder
    that stops below a crop would not notice that the rest is missing.
    """
    if not (content.startswith(_JPEG_START) and content.endswith(_JPEG_END)):
        return None
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as header:
            if "exif" in header.info and header.getexif().get(_ORIENTATION_TAG, 0) > _UPRIGHT:
                return None
            if header.mode == "CMYK" or header.height * header.width > image_files.MAX_PIXELS:
                return None
            return header.height, header.width
    except (OSError, SyntaxError, ValueError, TypeError, Image.DecompressionBombError):
        return None  # `record_pixels` names the fault.
