"""Evaluation of the U-Net on whole held-out images, and its pictures for the report."""

from typing import Dict, Optional, Sequence, Tuple

import numpy as np

from gradwire.estimators.task import Evaluation, Metrics, Picture, TrainedModel
from gradwire.estimators.unet.tiles import Predictor, predict_image, predict_window
from gradwire.models.segmentation_metrics import (
    HALF,
    THRESHOLDS,
    PixelCounts,
    confusion,
    count_image,
)
from gradwire.pipelines.segmentation.samples import DEFECT_LEVEL, Sample

_PICTURED_RANKS = {
    "Best": 1.0,
    "Upper quartile": 0.75,
    "Median": 0.5,
    "Lower quartile": 0.25,
    "Worst": 0.0,
}
_FOUND, _MISSED, _FALSE_ALARM = (0, 158, 115), (86, 180, 233), (213, 94, 0)


def evaluate(model: TrainedModel, samples: Sequence[Sample], tile_size: int) -> Evaluation:
    def score(index: int) -> Tuple[int, np.ndarray]:
        image, mask = samples[index].load()
        return index, count_image(predict_image(image, model, tile_size), mask)

    scores = model.map(score, range(len(samples)))
    stacked = np.array([counts for _, counts in scores], np.float64)
    by_field = stacked.reshape(len(scores), len(PixelCounts._fields), len(THRESHOLDS))
    counts = PixelCounts(*np.ascontiguousarray(by_field.swapaxes(0, 1)))
    pictures = [
        _picture(samples[scores[place][0]], caption, model, tile_size)
        for place, caption in (_captions(counts).items() if model.is_first else ())
    ]
    return Evaluation(metrics_of(counts), pictures)


def metrics_of(counts: PixelCounts) -> Metrics:
    defective = counts.true[:, HALF] > 0
    dice = counts.dice()
    cells = confusion((counts.predicted > 0).astype(int), defective[:, None].astype(int))
    totals = {cell: parts.sum(axis=0).tolist() for cell, parts in cells.items()}
    metrics = {
        "dice_defective": _mean(dice[defective, HALF]),
        "iou_defective": _mean(counts.iou()[defective, HALF]),
        "true_positive_rate": _mean(cells["TP"][defective, HALF]),
        "true_negative_rate": _mean(cells["TN"][~defective, HALF]),
    }
    metrics.update({f"Confusion_Matrix_{cell}": totals[cell][HALF] for cell in totals})
    for column, threshold in enumerate(THRESHOLDS):
        metrics[f"IoU_THS_{threshold}"] = _mean(dice[:, column])
        for cell in totals:
            metrics[f"Confusion_Matrix_{cell}_THS_{threshold}"] = totals[cell][column]
    return metrics


def _captions(counts: PixelCounts) -> Dict[int, str]:
    """Defective images from the best Dice to the worst, then the most troubled clean one."""
    dice, flagged = counts.dice()[:, HALF], counts.predicted[:, HALF]
    ranked = [index for index in np.argsort(dice, kind="stable") if counts.true[index, HALF]]
    captions: Dict[int, str] = {}
    for title, quantile in _PICTURED_RANKS.items() if ranked else ():
        index = ranked[round(quantile * (len(ranked) - 1))]
        captions[index] = f"{title}, Dice {dice[index]:.2f}"
    clean = np.flatnonzero(counts.true[:, HALF] == 0)
    if clean.size:
        index = clean[flagged[clean].argmax()]
        captions[index] = f"Worst clean image, {flagged[index]:,.0f} pixels flagged"
    return captions


def _picture(sample: Sample, caption: str, predictor: Predictor, tile_size: int) -> Picture:
    image, mask = sample.load()
    # Shrinking a large image to the page would hide a small defect.
    if max(mask.shape) > tile_size:
        caption += " (a part is shown)"
    window = _window_around_defect(mask, tile_size)
    probabilities = predict_window(image, window, predictor, tile_size)
    image, mask = image[window], mask[window]
    true, predicted = mask >= DEFECT_LEVEL, probabilities > 0.5
    overlay = np.broadcast_to(image, (*mask.shape, 3)).copy()
    overlay[true & predicted] = _FOUND
    overlay[true & ~predicted] = _MISSED
    overlay[~true & predicted] = _FALSE_ALARM
    panels = {
        "Image": image,
        "Mask": mask,
        "Prediction": np.rint(255 * np.nan_to_num(probabilities)).astype(np.uint8),
        "Found (green), missed (blue), false (orange)": overlay,
    }
    return Picture(f"{caption}: {sample.name}", panels)


def _window_around_defect(mask: np.ndarray, side: int) -> Tuple[slice, ...]:
    centre = np.unravel_index(mask.argmax(), mask.shape)
    starts = [max(0, min(at - side // 2, length - side)) for at, length in zip(centre, mask.shape)]
    return tuple(slice(start, start + side) for start in starts)


def _mean(values: np.ndarray) -> Optional[float]:
    return float(values.mean()) if values.size else None
