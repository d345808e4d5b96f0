"""Images without labels, as 8-bit pixels of one shape, for models of their distribution."""

import hashlib
from typing import Dict, Sequence, Tuple

import numpy as np

from gradwire.errors import DataError, UsageError
from gradwire.pipelines.classification.decoding import record_pixels
from gradwire.pipelines.classification.labelled import (
    ComputedImages,
    ImageSet,
    LabelledImages,
    StoredExample,
)
from gradwire.pipelines.classification.resampling import resample
from gradwire.pipelines.classification.windows import Window
from gradwire.pipelines.io.image_files import skimage_photograph
from gradwire.pipelines.source import ExampleSource

SIDE_MULTIPLE = 4
_LARGEST_KEPT_SIDE = 64
# The astronaut Eileen Collins is NASA's, in the public domain. The coffee cup is by Rachel Michetti
# and the cat by Stefan van der Walt, both under CC0.
_PHOTOGRAPHS = ("astronaut", "coffee", "chelsea")
_HELD_OUT_PART = 5


class PixelSource(ExampleSource):
    """Gives an `image`, with no augmentation."""

    def __init__(self, images: LabelledImages, shape: Sequence[int]) -> None:
        self._images, self._shape = images, tuple(shape)
        self.signature = {"image": (np.dtype(np.uint8), self._shape)}

    def __len__(self) -> int:
        return len(self._images)

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        return {"image": fitted(self._images.read(index)._replace(recurs=True), self._shape)}


def shape_for(images: LabelledImages, size: int, channels: int) -> Tuple[int, int, int]:
    """Small images whose format fixes a shape keep it, but for a crop to multiples of 4."""
    if images.shape is None:
        return size, size, channels
    height, width, channels = images.shape
    if min(height, width) < SIDE_MULTIPLE or max(height, width) > max(size, _LARGEST_KEPT_SIDE):
        return size, size, channels
    return height - height % SIDE_MULTIPLE, width - width % SIDE_MULTIPLE, channels


def fitted(record: StoredExample, shape: Sequence[int]) -> np.ndarray:
    """The middle of the image. It is resized only if need be, as that changes its likelihood."""
    height, width, channels = shape
    pixels = record_pixels(record, channels)
    if pixels.dtype != np.uint8:
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise DataError(
                f"{record.place}: has values from {pixels.min():g} to {pixels.max():g}, but 8-bit "
                "pixels can only be made of values from 0 to 1."
            )
        pixels = np.rint(pixels * 255).astype(np.uint8)
    spare = pixels.shape[0] - height, pixels.shape[1] - width
    if min(spare) < 0 or min(spare) >= SIDE_MULTIPLE:
        whole = record._replace(image=pixels)
        pixels = resample(max(height, width), channels, whole, _central_square)
    top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
    return np.array(pixels[top : top + height, left : left + width], order="C")


def _central_square(height: int, width: int) -> Window:
    side = min(height, width)
    return Window((height - side) // 2, (width - side) // 2, side, side)


def _patches(regions: Sequence[np.ndarray], side: int, count: int) -> LabelledImages:
    corners = np.random.RandomState(0).random_sample((count, 2))

    def read(index: int) -> StoredExample:
        region = regions[index % len(regions)]
        top, left = (corners[index] * (np.array(region.shape[:2]) - side + 1)).astype(int)
        return StoredExample(region[top : top + side, left : left + side], 0, f"patch {index}")

    return ComputedImages(count, read, (side, side, 3))


def photograph_patches(side: int, training: int, held_out: int) -> ImageSet:
    """Of photographs that ship with scikit-image, so that nothing is downloaded.

    Held-out patches come from each photograph's right-hand fifth, which no other touches.
    """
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
