"""The default data: scratches, stains, wear and pitting generated onto photographs of textures.

The photographs ship with scikit-image under CC0: brick and gravel from CC0Textures, and grass by
linolafett. Held-out images come from a strip of each photograph that training never sees.
"""

import functools
import hashlib
import zlib
from typing import Callable, List, Optional, Tuple

import numpy as np
from numpy.random import RandomState
from PIL import Image, ImageDraw, ImageFilter

from gradwire.pipelines.io.image_files import skimage_photograph
from gradwire.pipelines.segmentation.samples import (
    Pair,
    Sample,
    SegmentationSet,
    cached_pair,
    describe_split,
    usual_validation_share,
)

TEXTURES = ("brick", "grass", "gravel")
SIDE = 128
FIRST_HELD_OUT_ROW = 352

_TRAINING_IMAGES, _HELD_OUT_IMAGES = 720, 72
_CLEAN_EVERY = 4

_Defect = Callable[[np.ndarray, RandomState], Tuple[np.ndarray, np.ndarray]]
"""Gives the surface as it looks where it is damaged, and where that is, from 0 to 1."""


def generated_set(channels: int, validation_share: Optional[float] = 0.0) -> SegmentationSet:
    """The same images in every job, whatever its seed. Each is drawn when it is first used."""
    photographs = [skimage_photograph(name, 1)[..., 0] for name in TEXTURES]
    checksum = zlib.crc32(np.array(photographs).tobytes())

    def samples(split: str, rows: slice, numbers: range) -> List[Sample]:
        result = []
        for number in numbers:
            turn, texture = divmod(number, len(TEXTURES))
            defective = turn % _CLEAN_EVERY != 0
            draw = functools.partial(_draw, photographs[texture][rows], number, defective, channels)
            name = f"generated/{split}/{TEXTURES[texture]}_{number}"
            load = functools.partial(cached_pair, draw, name, channels, checksum)
            result.append(Sample(name, defective, load))
        return result

    numbers = range(_TRAINING_IMAGES + _HELD_OUT_IMAGES)
    training = samples("train", np.s_[:FIRST_HELD_OUT_ROW], numbers[:_TRAINING_IMAGES])
    held_out = samples("test", np.s_[FIRST_HELD_OUT_ROW:], numbers[_TRAINING_IMAGES:])
    if validation_share is None:
        validation_share = usual_validation_share(sum(each.defective for each in training))
    kept = max(len(training) - round(validation_share * len(training)), 2 * len(TEXTURES))
    training, validation = training[:kept], training[kept:]
    description = (
        "generated defects on scikit-image's brick, grass and gravel photographs (CC0): "
        f"{describe_split(training, held_out, validation)}; --data PATH trains on your own images"
    )
    digest = hashlib.sha256(repr([sample.name for sample in training + held_out]).encode())
    for sample in held_out:
        digest.update(sample.load()[1].tobytes())
    return SegmentationSet(training, held_out, description, digest.hexdigest(), [], validation)


def _draw(texture: np.ndarray, number: int, defective: bool, channels: int) -> Pair:
    random = RandomState(number)
    top, left = (random.randint(side - SIDE + 1) for side in texture.shape)
    surface = texture[top : top + SIDE, left : left + SIDE].astype(np.float32)
    surface += random.uniform(0.2, 0.5) * (surface.mean() - surface)  # Softer light.
    mask = np.zeros((SIDE, SIDE), bool)
    for _ in range(random.randint(1, 3) if defective else 0):
        damaged, extent = _DEFECTS[random.randint(len(_DEFECTS))](surface, random)
        surface += extent * (damaged - surface)
        mask |= extent >= 0.5
    # Uneven light and sensor noise, so that no grey level gives a defect away.
    ramp = np.linspace(-1, 1, SIDE)
    light = random.uniform(0.75, 1.25) + np.add.outer(*np.outer(random.uniform(-0.1, 0.1, 2), ramp))
    surface = surface * light + random.normal(0, 2, surface.shape)
    image = np.clip(np.rint(surface), 0, 255).astype(np.uint8)
    return np.dstack([image] * channels), mask.astype(np.uint8) * np.uint8(255)


def _scratch(surface: np.ndarray, random: RandomState) -> Tuple[np.ndarray, np.ndarray]:
    """A thin curved groove, darker or brighter than what is around it."""
    headings = random.uniform(0, 2 * np.pi) + np.cumsum(random.normal(0, 0.15, 12))
    path = np.cumsum(_directions(headings) * random.uniform(4, 7), axis=0)
    path += _centre(random) - path[len(path) // 2]
    width = random.randint(4, 7)
    extent = _paint(lambda pen: pen.line(path.ravel().tolist(), 255, width, "curve"), 0.6)
    shade = surface.mean() + random.choice([-1, 1]) * random.uniform(80, 115)
    return 0.15 * surface + 0.85 * shade, extent


def _stain(surface: np.ndarray, random: RandomState) -> Tuple[np.ndarray, np.ndarray]:
    """A dark blot through which the texture still shows."""
    return surface * random.uniform(0.2, 0.45), _blot(random)


def _worn_patch(surface: np.ndarray, random: RandomState) -> Tuple[np.ndarray, np.ndarray]:
    """A pale patch that has lost most of its texture."""
    shade = surface.mean() + random.uniform(55, 90)
    return shade + random.uniform(0.1, 0.3) * (surface - surface.mean()), _blot(random)


def _pitting(surface: np.ndarray, random: RandomState) -> Tuple[np.ndarray, np.ndarray]:
    """A patch of fine speckle that is, on average, as bright as the rest."""
    speckle = random.choice([-1, 1], surface.shape) * random.uniform(35, 55)
    return (surface + surface.mean()) / 2 + speckle, _blot(random)


_DEFECTS: Tuple[_Defect, ...] = (_scratch, _stain, _worn_patch, _pitting)


def _blot(random: RandomState) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    waves = sum(
        random.uniform(0, 0.5 / order) * np.cos(order * angles + random.uniform(0, 2 * np.pi))
        for order in (2, 3, 5)
    )
    radii = random.uniform(7, 16) * (np.ones_like(angles) + waves)
    outline = _centre(random) + _directions(angles) * radii[:, None]
    return _paint(lambda pen: pen.polygon(outline.ravel().tolist(), 255), 1.2)


def _centre(random: RandomState) -> np.ndarray:
    return random.uniform(8, SIDE - 8, 2)


def _directions(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def _paint(stroke: Callable[[ImageDraw.ImageDraw], None], softness: float) -> np.ndarray:
    canvas = Image.new("L", (SIDE, SIDE))
    stroke(ImageDraw.Draw(canvas))
    return np.asarray(canvas.filter(ImageFilter.GaussianBlur(softness)), np.float32) / 255
