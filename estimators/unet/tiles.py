"""Predicts a whole image at its own resolution, in bounded memory."""

from typing import Callable, Iterator, Sequence, Tuple

import numpy as np

from gradwire.estimators.task import Outputs
from gradwire.models.normalization import REACH
from gradwire.models.unet import CONTEXT, SIZE_MULTIPLE

Predictor = Callable[[np.ndarray], Outputs]

MARGIN = CONTEXT + REACH
"""How far from a cut the predictions of a tile differ from those of the whole image."""


def predict_image(image: np.ndarray, predictor: Predictor, tile_size: int) -> np.ndarray:
    """The defect probabilities [height, width] of a uint8 image [height, width, channels].

    A side longer than `tile_size` is cut into tiles. They start on the pooling grid and overlap by
    all that the network can see, so the result is that of one pass over the whole image.
    """
    probabilities = np.empty(image.shape[:2], np.float32)
    for rows, kept_rows in _spans(image.shape[0], tile_size):
        for columns, kept_columns in _spans(image.shape[1], tile_size):
            tile = predictor(image[None, rows, columns])["probabilities"][0, :, :, 0]
            probabilities[rows, columns][kept_rows, kept_columns] = tile[kept_rows, kept_columns]
    return probabilities


def predict_window(
    image: np.ndarray, window: Sequence[slice], predictor: Predictor, tile_size: int
) -> np.ndarray:
    """`predict_image(...)[window]`, at the cost of the window and its surroundings alone."""
    around, inside = [], []
    for span in window:
        start = max(span.start - span.start % SIZE_MULTIPLE - MARGIN, 0)
        around.append(slice(start, span.stop + -span.stop % SIZE_MULTIPLE + MARGIN))
        inside.append(slice(span.start - start, span.stop - start))
    return predict_image(image[tuple(around)], predictor, tile_size)[tuple(inside)]


def _spans(length: int, tile_size: int) -> Iterator[Tuple[slice, slice]]:
    """Along one axis: each tile's place in the image, and the part of the tile to keep."""
    start = 0
    while start + tile_size < length:
        yield slice(start, start + tile_size), slice(MARGIN if start else 0, -MARGIN)
        start += tile_size - 2 * MARGIN
    yield slice(start, length), slice(MARGIN if start else 0, None)
