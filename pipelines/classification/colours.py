"""Random changes of colour. Pixels are float32 [height, width, channels]."""

import math
from random import Random
from typing import NamedTuple

import numpy as np

from gradwire.pipelines.classification.decoding import LUMA

_INCEPTION_BRIGHTNESS = 32 / 255
_INCEPTION_FACTORS = (0.5, 1.5)
_INCEPTION_HUE_TURNS = 0.2
_CIFAR_BRIGHTNESS = 63 / 255
_CIFAR_CONTRASTS = (0.2, 1.8)

# For pixels as rows: `pixel @ _TO_GREY` is its grey in every channel, and `pixel @ _QUARTER_TURN`
# turns a pixel without grey by a quarter of the colour circle.
_TO_GREY = np.outer(LUMA, np.ones(3, np.float32))
_TO_CHROMA = np.eye(3, dtype=np.float32) - _TO_GREY
_QUARTER_TURN = (np.cross(np.ones(3), np.eye(3)) / math.sqrt(3)).astype(np.float32) @ _TO_CHROMA


class Tint(NamedTuple):
    """Turns each pixel into `pixel @ mix + brightness`. Grey pixels are not mixed."""

    mix: np.ndarray

    brightness: float
    """As a share of white."""


def inception_tint(random: Random, fast_mode: bool) -> Tint:
    """Brightness and saturation; unless `fast_mode`, hue too."""
    brightness = random.uniform(-_INCEPTION_BRIGHTNESS, _INCEPTION_BRIGHTNESS)
    saturation, chroma = random.uniform(*_INCEPTION_FACTORS), _TO_CHROMA
    if not fast_mode:
        angle = 2 * math.pi * random.uniform(-_INCEPTION_HUE_TURNS, _INCEPTION_HUE_TURNS)
        chroma = math.cos(angle) * _TO_CHROMA + math.sin(angle) * _QUARTER_TURN
    return Tint(_TO_GREY + saturation * chroma, brightness)


def inception_contrast(pixels: np.ndarray, random: Random) -> np.ndarray:
    """Changes `pixels`."""
    _scale_contrast(pixels, random.uniform(*_INCEPTION_FACTORS))
    return pixels


def distort_cifar(pixels: np.ndarray, white: float, random: Random) -> np.ndarray:
    """Brightness and contrast. Changes `pixels`."""
    _scale_contrast(pixels, random.uniform(*_CIFAR_CONTRASTS))
    pixels += white * random.uniform(-_CIFAR_BRIGHTNESS, _CIFAR_BRIGHTNESS)
    return pixels


def _scale_contrast(pixels: np.ndarray, factor: float) -> None:
    """Scales the distance from each channel's mean."""
    height, width, _ = pixels.shape
    # NumPy is slow along an axis as short as the channels, so both steps work on whole rows.
    means = pixels.sum(axis=0).sum(axis=0) / (height * width)
    pixels *= factor
    pixels += ((1 - factor) * means)[None].repeat(width, axis=0)
