"""Reads MNIST's four idx files, gzipped or not."""

import functools
import gzip
import operator
import struct
import zlib
from pathlib import Path
from typing import NamedTuple, Tuple

import numpy as np

from gradwire.errors import DataError

SIDE, CLASSES = 28, 10
_UNSIGNED_BYTES = b"\0\0\x08"


class Digits(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def read_digits(folder: Path, split: str) -> Digits:
    """`split` is "train" or "t10k"."""
    images_path, labels_path = (_find(folder, f"{split}-{kind}") for kind in ("images", "labels"))
    images, labels = _read_idx(images_path), _read_idx(labels_path)
    if images.shape[1:] != (SIDE, SIDE) or not len(images):
        raise DataError(f"{images_path} has shape {images.shape}, not some {SIDE}x{SIDE} images.")
    if labels.shape != images.shape[:1] or labels.max() >= CLASSES:
        raise DataError(
            f"{labels_path} does not hold one digit for each of the {len(images):,} images."
        )
    return Digits(images, labels)


def _find(folder: Path, name: str) -> Path:
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder. Give the one that holds MNIST's idx files.")
    for path in sorted(folder.glob(f"{name}[-.]idx*")):
        if path.is_file():
            return path
    raise DataError(f"{folder} has no file {name}-idx*-ubyte, gzipped or not.")


def idx_layout(start: bytes, size: int, path: Path) -> Tuple[int, Tuple[int, ...]]:
    """The offset and shape of the array in an idx file of `size` bytes that has this `start`."""
    axes = idx_axes(start)
    offset = 4 * (1 + axes)
    if not axes or len(start) < offset:
        raise DataError(f"{path} is not a whole idx file of bytes: it does not start like one.")
    shape = struct.unpack_from(f">{axes}I", start, 4)
    if size - offset != functools.reduce(operator.mul, shape):
        raise DataError(
            f"{path} is not a whole idx file of bytes: it has {size - offset:,} bytes for an "
            f"array of shape {list(shape)}."
        )
    return offset, shape


def idx_axes(start: bytes) -> int:
    """The number of axes of an idx file of bytes that starts so. 0 for any other file."""
    return start[3] if len(start) > 3 and start.startswith(_UNSIGNED_BYTES) else 0


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is not a whole idx file of bytes: {error}.") from None
    offset, shape = idx_layout(content, len(content), path)
    return np.frombuffer(content, np.uint8, offset=offset).reshape(shape)
