"""The U-Net's pictures: overlays, probability maps, and the report's examples."""

from typing import Dict, Sequence, Tuple

import numpy as np

from gradwire.estimators.unet.operating_point import OperatingPoint
from gradwire.estimators.unet.tiles import Tiler
from gradwire.pipelines.segmentation.classes import palette
from gradwire.pipelines.segmentation.crops import outline
from gradwire.pipelines.segmentation.samples import DEFECT_LEVEL, IGNORE, Sample
from gradwire.training.task import Picture

_PICTURED_RANKS = {
    "Best": 1.0,
    "Upper quartile": 0.75,
    "Median": 0.5,
    "Lower quartile": 0.25,
    "Worst": 0.0,
}
_FOUND, _MISSED, _FALSE_ALARM = (0, 158, 115), (86, 180, 233), (213, 94, 0)
_TINT = 0.3


def probability_map(probabilities: np.ndarray) -> np.ndarray:
    return np.rint(255 * np.nan_to_num(probabilities)).astype(np.uint8)


def marked(image: np.ndarray, numbers: np.ndarray, has_classes: bool) -> np.ndarray:
    """Outlines and tints what is flagged, so that the defect itself stays in sight."""
    overlay, flagged = _in_colour(image), numbers > 0
    colours = np.broadcast_to(_FALSE_ALARM, (256, 3))
    if has_classes:  # VOC's are too dark for a line.
        colours = np.minimum(2 * palette().astype(int), 255)
    overlay[flagged] = (1 - _TINT) * overlay[flagged] + _TINT * colours[numbers[flagged]]
    edge = outline(flagged * np.uint8(255))
    overlay[edge] = colours[numbers[edge]]
    return overlay


def compared(image: np.ndarray, true: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    overlay = _in_colour(image)
    overlay[true & flagged] = _FOUND
    overlay[true & ~flagged] = _MISSED
    overlay[~true & flagged] = _FALSE_ALARM
    return overlay


def captions(dice: np.ndarray, true: np.ndarray, flagged: np.ndarray) -> Dict[int, str]:
    """Defective images from the best Dice to the worst, then the most troubled clean one."""
    ranked = [index for index in np.argsort(dice, kind="stable") if true[index]]
    found: Dict[int, str] = {}
    if ranked:
        for title, quantile in _PICTURED_RANKS.items():
            index = ranked[round(quantile * (len(ranked) - 1))]
            found[index] = f"{title}, Dice {dice[index]:.2f}"
    clean = np.flatnonzero(true == 0)
    if clean.size:
        index = clean[flagged[clean].argmax()]
        found[index] = f"Worst clean image, {flagged[index]:,.0f} pixels flagged"
    return found


def example(
    sample: Sample, caption: str, tiler: Tiler, point: OperatingPoint, names: Sequence[str]
) -> Picture:
    image, mask = sample.load()
    # Shrinking a large image to the page would hide a small defect.
    if max(mask.shape) > tiler.wanted_side:
        caption += " (a part is shown)"
    window = _window_around_defect(sample.levels(mask), tiler.wanted_side)
    prediction, image, mask = tiler.predict(image, window), image[window], mask[window]
    true, flagged = sample.levels(mask) >= DEFECT_LEVEL, point.flagged(prediction.probabilities)
    panels = {"Image": image, "Mask": mask, "Prediction": probability_map(prediction.probabilities)}
    if sample.is_numbered:
        flagged &= mask != IGNORE
        panels["Mask"] = palette()[mask] if len(names) > 1 else sample.levels(mask)
    if sample.is_numbered and len(names) > 1:
        panels["Predicted classes"] = palette()[prediction.classes * flagged]
    panels["Found (green), missed (blue), false (orange)"] = compared(image, true, flagged)
    return Picture(f"{caption}: {sample.name}", panels)


def _in_colour(image: np.ndarray) -> np.ndarray:
    return np.broadcast_to(image, (*image.shape[:2], 3)).copy()


def _window_around_defect(mask: np.ndarray, side: int) -> Tuple[slice, ...]:
    centre = np.unravel_index(mask.argmax(), mask.shape)
    starts = [max(0, min(at - side // 2, length - side)) for at, length in zip(centre, mask.shape)]
    return tuple(slice(start, start + side) for start in starts)
