"""Patches of photographs that ship with scikit-image, so that nothing is downloaded.

The astronaut Eileen Collins is NASA's, in the public domain. The coffee cup is by Rachel Michetti
and the cat by Stefan van der Walt, both under CC0.
"""

import hashlib
from typing import Sequence

import numpy as np

from gradwire.errors import UsageError
from gradwire.pipelines.classification.labelled import (
    ComputedImages,
    ImageSet,
    LabelledImages,
    StoredExample,
)
from gradwire.pipelines.io.image_files import skimage_photograph

_PHOTOGRAPHS = ("astronaut", "coffee", "chelsea")
_HELD_OUT_PART = 5


def _patches(regions: Sequence[np.ndarray], side: int, count: int) -> LabelledImages:
    corners = np.random.RandomState(0).random_sample((count, 2))

    def read(index: int) -> StoredExample:
        region = regions[index % len(regions)]
        top, left = (corners[index] * (np.array(region.shape[:2]) - side + 1)).astype(int)
        return StoredExample(region[top : top + side, left : left + side], 0, f"patch {index}")

    return ComputedImages(count, read, (side, side, 3))


def photograph_patches(side: int, training: int, held_out: int) -> ImageSet:
    """Held-out patches come from each photograph's right-hand fifth, which no other touches."""
    photographs = [skimage_photograph(name, 3) for name in _PHOTOGRAPHS]
    widths = [photograph.shape[1] // _HELD_OUT_PART for photograph in photographs]
    if side > min(widths):
        raise UsageError(
            f"The default data has patches of up to {min(widths)} pixels, but image_size is "
            f"{side}. Lower it, or give --data."
        )
    digest = hashlib.sha256(f"{side}/{training}/{held_out}".encode())
    for photograph in photographs:
        digest.update(photograph.tobytes())
    return ImageSet(
        _patches([one[:, :-width] for one, width in zip(photographs, widths)], side, training),
        _patches([one[:, -width:] for one, width in zip(photographs, widths)], side, held_out),
        (),
        "patches of scikit-image's photographs of an astronaut (NASA, public domain), a coffee cup "
        f"(Rachel Michetti, CC0) and a cat (Stefan van der Walt, CC0): {training:,} for training, "
        f"{held_out:,} held out from other regions",
        digest.hexdigest(),
    )
