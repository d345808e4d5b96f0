"""Checks the shapes of an annotation, and draws them into a mask of class numbers."""

import dataclasses
import math
from typing import Any, Callable, NamedTuple, Optional, Sequence, Tuple

import numpy as np
from PIL import Image, ImageDraw

from gradwire.errors import DataError

MOST_POINTS = 100_000
SLACK = 0.05
"""Tools let an outline run over the edge by this share of the image."""

_FARTHEST = 100_000
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # As LabelMe draws them.

# The fewest and the most points of each kind.
KINDS = {
    "polygon": (3, MOST_POINTS),
    "rectangle": (2, 4),
    "circle": (2, 2),
    "line": (2, MOST_POINTS),
    "point": (1, 1),
    "bitmap": (1, 2),
}

Size = Tuple[int, int]


class Shape(NamedTuple):
    place: str
    """Its file and its index there."""

    label: str
    kind: str
    points: np.ndarray
    """[count, 2] as x and y. A bitmap's first is its upper left corner."""

    bitmap: Optional[Callable[[Size], np.ndarray]] = None


Numbering = Callable[[str], int]
Paint = Callable[[Sequence[Shape], Size, Numbering], np.ndarray]


def shape_of(place: str, label: str, kind: str, coordinates: Any) -> Shape:
    """`coordinates` is x, y, x, y and so on, or a list of pairs."""
    flat = coordinates
    if isinstance(flat, list) and all(isinstance(one, list) and len(one) == 2 for one in flat):
        flat = [value for pair in flat for value in pair]
    if not isinstance(flat, list) or len(flat) % 2 or not {*map(type, flat)} <= {int, float}:
        raise DataError(f"{place}: its points must be pairs of numbers; got {coordinates!r:.60}.")
    fewest, most = KINDS[kind]
    if not fewest <= len(flat) // 2 <= most:
        wanted = f"at least {fewest}" if len(flat) // 2 < fewest else f"at most {most:,}"
        raise DataError(f"{place}: a {kind} needs {wanted} point(s), and has {len(flat) // 2:,}.")
    for value in flat:
        if not abs(value) <= _FARTHEST:
            raise DataError(f"{place}: the coordinate {value!r:.20} is in no image.")
    return Shape(place, label, kind, np.array(flat, np.float64).reshape(-1, 2))


def require_boxes(place: str, fills_boxes: bool) -> None:
    if not fills_boxes:
        raise DataError(
            f"{place}: is a box without an outline. Export the data for segmentation or, if all "
            "that is inside a box is a defect, add --set boxes=fill."
        )


@dataclasses.dataclass(eq=False)
class Drawing:
    """A `Painter`, which checks its shapes against the image and has `paint` draw them."""

    shapes: Sequence[Shape]
    paint: Paint
    number_of: Numbering
    is_relative: bool = False

    stated: Optional[Tuple[str, Any, Any]] = None
    """A place, and the height and width that it gives the image."""

    def __call__(self, size: Size) -> np.ndarray:
        self._require_size(size)
        shapes, sides = self.shapes, np.array(size[::-1])
        outlines = [shape for shape in shapes if not shape.bitmap]
        if self.is_relative:
            shapes = [shape._replace(points=shape.points * sides) for shape in shapes]
        elif outlines and 0 < max(shape.points.max() for shape in outlines) <= 1 + SLACK:
            raise DataError(
                f"{outlines[0].place}: its coordinates go from 0 to 1, but this format counts "
                "pixels. Multiply them by the image's width and height."
            )
        for shape in shapes:
            is_outside = (shape.points.min(0) > sides).any() or (shape.points.max(0) < 0).any()
            if is_outside and shape.kind != "circle":
                raise DataError(
                    f"{shape.place}: lies outside of its image of {size[1]} x {size[0]} pixels."
                )
        return self.paint(shapes, size, self.number_of)

    def _require_size(self, size: Size) -> None:
        place, height, width = self.stated or ("", None, None)
        is_stated = all(isinstance(side, (int, float)) and side > 0 for side in (height, width))
        if is_stated and (height, width) != size:
            is_turned = (width, height) == size
            hint = " Images are turned upright by their EXIF tag." if is_turned else ""
            raise DataError(
                f"{place}: was drawn on {width} x {height} pixels, but its image is {size[1]} x "
                f"{size[0]}.{hint}"
            )


def later_on_top(shapes: Sequence[Shape], size: Size, number_of: Numbering) -> np.ndarray:
    canvas = Image.new("L", size[::-1])
    for shape in shapes:
        _draw(canvas, shape, number_of(shape.label))
    return np.asarray(canvas)


def smaller_on_top(shapes: Sequence[Shape], size: Size, number_of: Numbering) -> np.ndarray:
    def area(shape: Shape) -> int:
        corner = np.floor(shape.points.min(0)).clip(min=0)
        width, height = (shape.points.max(0) - corner).astype(int) + 1
        alone = shape._replace(points=shape.points - corner)
        return np.count_nonzero(later_on_top([alone], (height, width), lambda label: 1))

    return later_on_top(sorted(shapes, key=area, reverse=True), size, number_of)


def _draw(canvas: Image.Image, shape: Shape, number: int) -> None:
    pen, points, flat = ImageDraw.Draw(canvas), shape.points, shape.points.ravel().tolist()
    if shape.bitmap:
        bitmap = Image.fromarray(shape.bitmap(canvas.size[::-1]).astype(np.uint8) * np.uint8(255))
        canvas.paste(number, (int(flat[0]), int(flat[1])), bitmap)
    elif shape.kind == "polygon":
        pen.polygon(flat, fill=number, outline=number)
    elif shape.kind == "rectangle":
        pen.rectangle([*points.min(0), *points.max(0)], fill=number)
    elif shape.kind == "line":
        pen.line(flat, fill=number, width=_LINE_WIDTH)
    else:
        radius = _POINT_RADIUS if shape.kind == "point" else math.hypot(*points[1] - points[0])
        pen.ellipse([*points[0] - radius, *points[0] + radius], fill=number)
