"""Evaluation of the U-Net on whole held-out images, and its pictures for the report."""

from typing import Dict, List, Optional, Sequence, Tuple

import numpy as np

from gradwire.estimators.task import Picture, Predictor, Score, TaskData
from gradwire.estimators.unet.tiles import predict_image, predict_window
from gradwire.models.segmentation_metrics import (
    HALF,
    THRESHOLDS,
    PixelCounts,
    confusion,
    count_image,
)
from gradwire.pipelines.segmentation.samples import DEFECT_LEVEL, SegmentationSet
from gradwire.pipelines.source import ExampleSource

_PICTURED_RANKS = {
    "Best": 1.0,
    "Upper quartile": 0.75,
    "Median": 0.5,
    "Lower quartile": 0.25,
    "Worst": 0.0,
}
_FOUND, _MISSED, _FALSE_ALARM = (0, 158, 115), (86, 180, 233), (213, 94, 0)


class UNetData(TaskData):
    def __init__(self, images: SegmentationSet, training: ExampleSource, tile_size: int) -> None:
        self.description = images.description
        self.fingerprint = images.fingerprint
        self.skipped = images.skipped
        self.training = training
        self.num_held_out = len(images.held_out)
        self._held_out = images.held_out
        self._tile_size = tile_size

    def score_chunk(self, indices: range, predictor: Predictor) -> List[Score]:
        return [self.score(index, predictor) for index in indices]

    def score(self, index: int, predictor: Predictor) -> Score:
        image, mask = self._held_out[index].load()
        counts = count_image(predict_image(image, predictor, self._tile_size), mask)
        return dict(zip(PixelCounts._fields, counts.tolist()))

    def metrics(self, scores: Sequence[Score]) -> Dict[str, Optional[float]]:
        counts = _stack(scores)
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

    def pictures(self, scores: Sequence[Score], predictor: Predictor) -> List[Picture]:
        """Defective images from the best Dice to the worst, then the most troubled clean one."""
        counts = _stack(scores)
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
        return [self._picture(index, caption, predictor) for index, caption in captions.items()]

    def _picture(self, index: int, caption: str, predictor: Predictor) -> Picture:
        sample = self._held_out[index]
        image, mask = sample.load()
        # Shrinking a large image to the page would hide a small defect.
        if max(mask.shape) > self._tile_size:
            caption += " (a part is shown)"
        window = _window_around_defect(mask, self._tile_size)
        probabilities = predict_window(image, window, predictor, self._tile_size)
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


def _stack(scores: Sequence[Score]) -> PixelCounts:
    return PixelCounts(
        *(
            np.array([score[field] for score in scores], np.float64).reshape(-1, len(THRESHOLDS))
            for field in PixelCounts._fields
        )
    )


def _mean(values: np.ndarray) -> Optional[float]:
    return float(values.mean()) if values.size else None
