"""Generated images to classify, for jobs without `--data`. Each is drawn when it is read."""

import functools
from typing import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from gradwire.pipelines.classification.labelled import ComputedImages, ImageSet, StoredExample

# Part of the fingerprint: raise it with any change to the pictures.
_VERSION = 1

_Draw = Callable[[int, int, np.random.RandomState], np.ndarray]
"""From a label and a side to float pixels [side, side, channels], about 0 to 255."""

# One stroke for each digit, as "xy" points on a grid from 0 to 8.
_DIGIT_STROKES = (
    "40 21 14 27 48 67 74 61 40",
    "32 50 48",
    "12 30 50 62 54 18 78",
    "21 40 61 53 34 65 67 48 17",
    "58 50 15 75",
    "70 20 23 53 75 67 48 17",
    "60 32 16 38 67 65 44 25",
    "10 70 54 38",
    "44 22 30 50 62 44 16 38 58 76 44",
    "63 44 23 21 40 61 63 58",
)
_DIGIT_SIDE = 28

_CORNERS = {"disc": 40, "triangle": 3, "square": 4, "star": 10, "ring": 40}
_SHAPE_CLASSES = [f"{fill} {shape}" for shape in _CORNERS for fill in ("plain", "striped")]


def generated_digits(training: int, held_out: int) -> ImageSet:
    """Grey 28x28 digits: bent, turned and noisy strokes, with a stray line across them."""
    names = [str(digit) for digit in range(len(_DIGIT_STROKES))]
    return _image_set("digits", _draw_digit, names, (_DIGIT_SIDE, 1), training, held_out)


def generated_shapes(side: int, training: int, held_out: int) -> ImageSet:
    """Five shapes, plain or striped, in any colour and at any angle, on a mottled ground."""
    return _image_set("shapes", _draw_shape, _SHAPE_CLASSES, (side, 3), training, held_out)


def _image_set(
    kind: str, draw: _Draw, names: Sequence[str], size: Sequence[int], training: int, held_out: int
) -> ImageSet:
    side, channels = size

    def read(split: int, index: int) -> StoredExample:
        label = index % len(names)
        drawn = draw(label, side, np.random.RandomState(2 * index + split))
        pixels = np.clip(drawn, 0, 255).astype(np.uint8)
        return StoredExample(pixels, label, f"generated image {index}")

    return ImageSet(
        ComputedImages(training, functools.partial(read, 0), (side, side, channels)),
        ComputedImages(held_out, functools.partial(read, 1), (side, side, channels)),
        names,
        f"generated {kind}, {side}x{side}: {training:,} training and {held_out:,} held-out images "
        f"in {len(names)} classes",
        f"generated-{kind}-{_VERSION}-{side}-{training}",
    )


def _draw_digit(label: int, side: int, random: np.random.RandomState) -> np.ndarray:
    grid = np.array([list(map(int, point)) for point in _DIGIT_STROKES[label].split()])
    points = (grid - 4 + random.normal(0, 0.45, grid.shape)) / 8 * random.uniform(0.45, 0.75, 2)
    points = _turned(points, random.normal(0, 0.2)) + 0.5 + random.uniform(-0.1, 0.1, 2)
    canvas = Image.new("L", (2 * side, 2 * side))
    pen = ImageDraw.Draw(canvas)
    pen.line(random.uniform(0, canvas.width, 4).tolist(), random.randint(80, 200), 2)
    pen.line(
        (points * canvas.width).ravel().tolist(), random.randint(160, 256), random.randint(3, 7)
    )
    return np.atleast_3d(canvas.reduce(2)) + random.normal(0, 20, (side, side, 1))


def _draw_shape(label: int, side: int, random: np.random.RandomState) -> np.ndarray:
    fill, shape = _SHAPE_CLASSES[label].split()
    angles = np.linspace(0, 2 * np.pi, _CORNERS[shape], endpoint=False)
    outline = np.stack([np.cos(angles), np.sin(angles)], 1) * random.uniform(0.28, 0.45)
    if shape == "star":
        outline[::2] *= 0.45
    outline, centre = _turned(outline, random.uniform(0, 2 * np.pi)), random.uniform(0.38, 0.62, 2)
    canvas = Image.new("L", (2 * side, 2 * side))
    for scale, level in [(1.0, 255), (0.55, 0)] if shape == "ring" else [(1.0, 255)]:
        corners = (centre + scale * outline) * canvas.width
        ImageDraw.Draw(canvas).polygon(corners.ravel().tolist(), level)
    cover = np.asarray(canvas.reduce(2), np.float32) / 255
    if fill == "striped":
        across, down = _turned(np.array([random.uniform(40, 60), 0]), random.uniform(0, np.pi))
        places = np.linspace(0, 1, side)
        cover *= 0.65 + 0.35 * np.sin(across * places + down * places[:, None])

    ground = random.uniform(30, 225, 3)
    colour = (ground + random.uniform(90, 165, 3)) % 255
    patches = np.clip(ground + random.normal(0, 18, (4, 4, 3)), 0, 255).astype(np.uint8)
    pixels = np.asarray(Image.fromarray(patches).resize((side, side), Image.BILINEAR), np.float32)
    noise = random.randint(-12, 13, (side, side, 1))
    return np.asarray(pixels + cover[..., None] * (colour - pixels) + noise)


def _turned(points: np.ndarray, angle: float) -> np.ndarray:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.asarray(points @ [[cos, sin], [-sin, cos]])
