"""Predicts a whole image at its own resolution, in bounded memory."""

import itertools
import math
from typing import Dict, Iterator, NamedTuple, Sequence, Tuple

import numpy as np

from gradwire.gathering.shards import map_sharded
from gradwire.models import resnet_unet
from gradwire.models.normalization import REACH
from gradwire.models.unet import CONTEXT, SIZE_MULTIPLE
from gradwire.pipelines.segmentation.samples import histogram, moments
from gradwire.training.params import Params
from gradwire.training.task import TrainedModel

TILE_SIGNATURE = "tile"

_Span = Tuple[slice, slice]
"""Along one axis: a tile's place in the image, and the part of the tile to keep."""


class Prediction(NamedTuple):
    """Both are [height, width]."""

    probabilities: np.ndarray
    """Of any defect."""

    classes: np.ndarray
    """The likeliest, from 1 up, if the pixel is a defect."""


def grid_of(params: Params) -> int:
    """The pixels of the image that one of the network's coarsest places covers."""
    return round(SIZE_MULTIPLE * params["shrink"])


class Tiler:
    """Tiles start on the pooling grid and overlap by all that the network can see, so the result
    is that of one pass over the whole image."""

    def __init__(self, model: TrainedModel, params: Params) -> None:
        is_resnet = params["unet_variant"] in resnet_unet.VARIANTS
        reach = REACH + (resnet_unet.CONTEXT if is_resnet else CONTEXT)
        if params["shrink"] > 1:
            reach += 4
        self._model, self._grid = model, grid_of(params)
        self._margin = math.ceil(reach / SIZE_MULTIPLE) * self._grid
        self.wanted_side = params["tile_size"] // SIZE_MULTIPLE * self._grid
        self._side = max(self.wanted_side, 2 * self._margin + 2 * self._grid)

    def predict(
        self, image: np.ndarray, window: Sequence[slice] = (), is_shared: bool = False
    ) -> Prediction:
        """For a uint8 image [height, width, channels]. A window costs only its surroundings.

        If it `is_shared`, all ranks give the same image, and each predicts some of the tiles.
        """
        of_image, around, inside = moments(histogram(image))[None], [], []
        for span in window:
            start = max(span.start - span.start % self._grid - self._margin, 0)
            around.append(slice(start, span.stop + -span.stop % self._grid + self._margin))
            inside.append(slice(span.start - start, span.stop - start))
        image = image[tuple(around)]
        planes = Prediction(
            np.empty(image.shape[:2], np.float32), np.ones(image.shape[:2], np.uint8)
        )

        def kept(place: Sequence[_Span]) -> Dict[str, np.ndarray]:
            (rows, kept_rows), (columns, kept_columns) = place
            inputs = {"images": image[None, rows, columns], "moments": of_image}
            outputs = self._model(inputs, TILE_SIGNATURE)
            return {name: tile[0, kept_rows, kept_columns, 0] for name, tile in outputs.items()}

        places = list(itertools.product(*map(self._spans, image.shape[:2])))
        tiles = map_sharded(lambda one: [kept(*one)], places) if is_shared else map(kept, places)
        for ((rows, kept_rows), (columns, kept_columns)), parts in zip(places, tiles):
            for name, part in parts.items():
                getattr(planes, name)[rows, columns][kept_rows, kept_columns] = part
        return Prediction(*(plane[tuple(inside)] for plane in planes))

    def _spans(self, length: int) -> Iterator[_Span]:
        start, margin = 0, self._margin
        while start + self._side < length:
            yield slice(start, start + self._side), slice(margin if start else 0, -margin)
            start += self._side - 2 * margin
        yield slice(start, length), slice(margin if start else 0, None)
