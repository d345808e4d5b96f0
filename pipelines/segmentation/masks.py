"""Reading masks, in the ways that labelling tools save them, as levels from 0 to 255."""

from pathlib import Path

import numpy as np
from PIL import Image

from gradwire.errors import DataError
from gradwire.pipelines.image_files import deep_values, image_pixels, is_deep, open_image
from gradwire.pipelines.segmentation.samples import DEFECT_LEVEL

_MOST_CLASSES = 32
_MOST_GREY_LABELS = 4  # Colour labels that were converted to grey, such as 0, 38 and 75.
_JPEG_NOISE = 32


def read_mask(path: Path) -> np.ndarray:
    """Decodes a mask to uint8 [height, width], where 255 is a defect and soft edges are kept."""
    image = open_image(path)
    lossy = image.format == "JPEG"
    if is_deep(image):
        return _read_deep(image, path)
    if image.mode == "L" and "transparency" not in image.info:
        return _read_levels(np.asarray(image), lossy, path)
    rgba = np.asarray(image.convert("RGBA"))
    colours, alpha = rgba[..., :3], rgba[..., 3]
    levels = colours.max(axis=2)
    coloured = (levels - colours.min(axis=2)).max() > (_JPEG_NOISE if lossy else 0)
    if alpha.min() < alpha.max() or not alpha.any():
        painted = np.where(alpha > 0, levels, 0)
        single_ink = coloured or not painted.any()
        levels = alpha if single_ink else (painted.astype(np.uint16) * alpha // 255)
        return _read_levels(levels.astype(np.uint8), lossy, path)
    if not coloured:
        return _read_levels(levels, lossy, path)
    if image.mode == "P" and levels.min() > 0:
        return _binary(np.asarray(image) > 0)  # No black: the first entry is the background.
    if levels.min() > (_JPEG_NOISE if lossy else 0) and np.ptp(colours, axis=(0, 1)).any():
        raise DataError(f"{path}: a coloured mask needs a black background, and this has none.")
    return _binary(levels > (levels.max() // 2 if lossy else 0))


def flat_share(path: Path) -> float:
    """The share of pixels at a file's darkest or brightest level: near 1 in a mask."""
    pixels = image_pixels(open_image(path), 1, path)
    return float(np.mean((pixels == pixels.min()) | (pixels == pixels.max())))


def _read_deep(image: Image.Image, path: Path) -> np.ndarray:
    if image.mode == "F" and image.getextrema()[1] > 1:
        image = image.convert("I")
    values, white = deep_values(image, path)
    if image.mode != "F":
        if values.max() <= 255:
            return _read_levels(values.astype(np.uint8), False, path)
        if values.max() < white / 2 and len(np.unique(values)) <= _MOST_CLASSES:
            return _binary(values > 0)
    return np.rint(values * (255 / white)).astype(np.uint8)


def _read_levels(levels: np.ndarray, lossy: bool, path: Path) -> np.ndarray:
    """Tells class numbers, such as 0/1 or 0/1/2, from levels out of 255."""
    histogram = np.array(Image.fromarray(levels).histogram())
    used = np.flatnonzero(histogram).tolist()
    if len(used) > _MOST_CLASSES and histogram[32:224].sum() > 0.75 * levels.size:
        raise DataError(f"{path}: is mostly mid-tones, like a photograph, and so is not a mask.")
    if 0 < used[-1] < DEFECT_LEVEL:
        are_classes = used[-1] <= _MOST_CLASSES or len(used) <= _MOST_GREY_LABELS
        if lossy or not are_classes or (used[0] and len(used) > 1):
            raise DataError(
                f"{path}: no pixel of this mask reaches {DEFECT_LEVEL} (the highest is "
                f"{used[-1]}), yet it is neither empty nor a map of class numbers from 0. Save it "
                "as a PNG with 0 and 255."
            )
        return _binary(levels > 0)
    if not lossy and 2 < len(used) <= _MOST_CLASSES and used == [*range(len(used) - 1), 255]:
        raise DataError(
            f"{path}: has the class numbers 0 to {used[-2]} and also 255, which may mean a defect "
            "or 'ignore'. Save it with 0 for the background and 255 for defects."
        )
    return levels


def _binary(defect: np.ndarray) -> np.ndarray:
    return defect.astype(np.uint8) * np.uint8(255)
