"""Which part of an image each preprocessing shows."""

import math
from random import Random
from typing import NamedTuple

_INCEPTION_AREAS = (0.1, 1.0)
_INCEPTION_ASPECTS = (3 / 4, 4 / 3)
_INCEPTION_ATTEMPTS = 100
CENTRAL_SHARE = 0.875
VGG_SIZE, VGG_SIDES = 224, (256, 512)


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def shrunk(self, ratio: int) -> "Window":
        """The nearest window in an image that is `ratio` times smaller."""
        edges = self.top, self.left, self.top + self.height, self.left + self.width
        top, left, bottom, right = ((edge + ratio // 2) // ratio for edge in edges)
        return Window(top, left, bottom - top, right - left)


def whole(height: int, width: int) -> Window:
    return Window(0, 0, height, width)


def inception_training(random: Random, height: int, width: int) -> Window:
    """A tenth or more of the area, nearly square. The whole image, if it is too narrow for that."""
    for _ in range(_INCEPTION_ATTEMPTS):
        aspect = random.uniform(*_INCEPTION_ASPECTS)
        # As in `sample_distorted_bounding_box`, the height is uniform, not the area.
        least, most = (math.sqrt(share * height * width / aspect) for share in _INCEPTION_AREAS)
        most = min(most, height, width / aspect)
        if least <= most:
            rows = random.uniform(least, most)
            return _anywhere(random, height, width, rows, rows * aspect)
    return whole(height, width)


def inception_evaluation(height: int, width: int) -> Window:
    return _central(height, width, CENTRAL_SHARE * height, CENTRAL_SHARE * width)


def vgg_training(random: Random, height: int, width: int) -> Window:
    """What a random crop shows once the shorter side has been resized to a random length."""
    side = min(height, width) * VGG_SIZE / random.randint(*VGG_SIDES)
    return _anywhere(random, height, width, side, side)


def vgg_evaluation(height: int, width: int) -> Window:
    side = min(height, width) * VGG_SIZE / VGG_SIDES[0]
    return _central(height, width, side, side)


def _anywhere(random: Random, height: int, width: int, rows: float, columns: float) -> Window:
    rows, columns = max(1, round(rows)), max(1, round(columns))
    return Window(
        random.randint(0, height - rows), random.randint(0, width - columns), rows, columns
    )


def _central(height: int, width: int, rows: float, columns: float) -> Window:
    top, left = int((height - rows) / 2), int((width - columns) / 2)
    return Window(top, left, height - 2 * top, width - 2 * left)
