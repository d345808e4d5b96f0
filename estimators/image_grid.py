"""Tiles images into one picture."""

import math
from pathlib import Path

import numpy as np

from gradwire.files import atomic_write
from gradwire.pipelines.io.image_files import as_image, as_png

_WHITE = 255


def tiled(images: np.ndarray) -> np.ndarray:
    """A nearly square grid of uint8 NHWC images, row by row, with a white line between them."""
    count, height, width, channels = images.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.full((rows * columns, height + 1, width + 1, channels), _WHITE, np.uint8)
    cells[:count, :height, :width] = images
    grid = cells.reshape(rows, columns, height + 1, width + 1, channels).swapaxes(1, 2)
    return grid.reshape(rows * (height + 1), columns * (width + 1), channels)[:-1, :-1]


def write_png(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(as_png(as_image(pixels)))
