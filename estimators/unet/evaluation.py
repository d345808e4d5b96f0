"""Scores the U-Net on whole images, and chooses its operating point."""

from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from gradwire.estimators.unet import pictures
from gradwire.estimators.unet.operating_point import OperatingPoint, best_point, score_points
from gradwire.estimators.unet.tiles import Tiler
from gradwire.models.segmentation_metrics import THRESHOLDS, PixelCounts, confusion
from gradwire.pipelines.segmentation import predictions
from gradwire.pipelines.segmentation.samples import DEFECT_LEVEL, IGNORE, Sample
from gradwire.training.task import Chart, Evaluation, Metrics, TrainedModel

TABLE_NAME = "held_out.csv"
TITLES = {
    "dice_defective": "Dice on defective images",
    "iou_defective": "IoU on defective images",
    "true_positive_rate": "Defective images flagged",
    "true_negative_rate": "Clean images passed",
    "Confusion_Matrix_TP": "Defects flagged",
    "Confusion_Matrix_TN": "Clean and passed",
    "Confusion_Matrix_FP": "False alarms",
    "Confusion_Matrix_FN": "Missed defects",
    "IoU": "Dice on all images",
    "threshold": "Threshold",
    "min_area": "Smallest region",
    "mean_class_iou": "Mean IoU of the classes",
}

_VERDICTS = {(1, 1): "found", (1, 0): "missed", (0, 1): "false alarm", (0, 0): "passed"}
_COLUMNS = ("file", "verdict", "dice", "defect_pixels", "flagged_pixels", "highest_probability")


class _Scores(NamedTuple):
    """Of one image. Counts have the rows of `PixelCounts`."""

    number: int
    at_point: List[int]

    by_threshold: np.ndarray
    """As the reference counts, which cuts the true mask at the threshold too."""

    curve: np.ndarray
    by_class: np.ndarray
    highest: float


def choose_point(model: TrainedModel, samples: Sequence[Sample]) -> OperatingPoint:
    tiler = Tiler(model, model.params)

    def score(sample: Sample) -> np.ndarray:
        image, mask = sample.load()
        probabilities = tiler.predict(image).probabilities * _scored(sample, mask)
        return score_points(probabilities, sample.levels(mask) >= DEFECT_LEVEL)

    return best_point(model.map(score, samples))


def evaluate(
    model: TrainedModel, samples: Sequence[Sample], names: Sequence[str], point: OperatingPoint
) -> Evaluation:
    """`names` is empty unless both the model and the data have classes."""
    tiler = Tiler(model, model.params)
    wanted = [name for name in predictions.EXTRAS if model.options.get(name)]
    extras = predictions.plan_extras([Path(one.name) for one in samples], model.out, wanted)
    scores = model.map(
        lambda at: _score(at, samples[at], tiler, point, extras[at]), range(len(samples))
    )
    if not scores:
        return Evaluation(_metrics(PixelCounts(*np.zeros((3, 0)))))
    fields = _Scores(*map(np.array, zip(*scores)))
    chosen = [samples[number] for number in np.ravel(fields.number)]
    at_point, by_threshold, curve = (
        PixelCounts(*np.ascontiguousarray(np.swapaxes(each, 0, 1), np.float64))
        for each in fields[1:4]
    )
    metrics = {**_metrics(at_point), **point._asdict()}
    metrics.update({**_class_metrics(fields.by_class.sum(0), names), **_by_threshold(by_threshold)})
    captions = pictures.captions(at_point.dice(), at_point.true, at_point.predicted)
    return Evaluation(
        metrics,
        [
            pictures.example(chosen[place], caption, tiler, point, names)
            for place, caption in (captions.items() if model.is_first else ())
        ],
        _summary(at_point, point, metrics, names),
        [_curve(curve, point)],
        {TABLE_NAME: _table(chosen, at_point, np.ravel(fields.highest))},
    )


def _scored(sample: Sample, mask: np.ndarray) -> Any:
    return mask != IGNORE if sample.is_numbered else True


def _score(
    number: int, sample: Sample, tiler: Tiler, point: OperatingPoint, extras: Dict[str, Path]
) -> _Scores:
    """Also writes the pictures that `extras` asks for."""
    image, mask = sample.load()
    prediction, levels, scored = tiler.predict(image), sample.levels(mask), _scored(sample, mask)
    true, flagged = levels >= DEFECT_LEVEL, point.flagged(prediction.probabilities) & scored
    for name, target in extras.items():
        if name == predictions.OVERLAYS:
            predictions.write_png(target, pictures.compared(image, true, flagged))
        else:
            predictions.write_png(target, pictures.probability_map(prediction.probabilities))
    by_threshold, curve = [], []
    for threshold in THRESHOLDS:
        above = point._replace(threshold=threshold).flagged(prediction.probabilities) & scored
        by_threshold.append(PixelCounts.of(above, levels > int(255 * threshold)))
        curve.append(PixelCounts.of(above, true))
    parts = prediction.classes[flagged], mask[true], mask[flagged & (mask == prediction.classes)]
    by_class = [np.bincount(part, minlength=256) for part in parts] if sample.is_numbered else []
    return _Scores(
        number,
        list(PixelCounts.of(flagged, true)),
        np.transpose(by_threshold),
        np.transpose(curve),
        np.array(by_class, np.int32),
        float(np.max(prediction.probabilities * scored)),
    )


def _cells(flagged: np.ndarray, defective: np.ndarray) -> Dict[str, np.ndarray]:
    return confusion((flagged > 0).astype(int), (defective > 0).astype(int))


def _metrics(counts: PixelCounts) -> Metrics:
    defective, cells = counts.true > 0, _cells(counts.predicted, counts.true)
    return {
        "dice_defective": _mean(counts.dice()[defective]),
        "iou_defective": _mean(counts.iou()[defective]),
        "true_positive_rate": _mean(cells["TP"][defective]),
        "true_negative_rate": _mean(cells["TN"][~defective]),
        **{f"Confusion_Matrix_{cell}": int(parts.sum()) for cell, parts in cells.items()},
    }


def _by_threshold(counts: PixelCounts) -> Metrics:
    cells = _cells(counts.predicted, counts.true[:, THRESHOLDS.index(0.5), None])
    metrics = {}
    for column, threshold in enumerate(THRESHOLDS):
        metrics[f"IoU_THS_{threshold}"] = _mean(counts.dice()[:, column])
        for cell, parts in cells.items():
            metrics[f"Confusion_Matrix_{cell}_THS_{threshold}"] = int(parts[:, column].sum())
    return metrics


def _class_metrics(totals: np.ndarray, names: Sequence[str]) -> Metrics:
    """Over all pixels at once. A class that is neither there nor predicted has no score."""
    metrics: Metrics = {}
    overlaps = []
    for number, name in enumerate(names, 1):
        counts = PixelCounts(*totals[:, number].astype(float))
        if counts.predicted or counts.true:
            metrics[f"class_dice/{name}"] = float(counts.dice())
            metrics[f"class_iou/{name}"] = float(counts.iou())
            overlaps.append(counts.iou())
    return {"mean_class_iou": _mean(np.array(overlaps)), **metrics} if names else {}


def _summary(
    counts: PixelCounts, point: OperatingPoint, metrics: Metrics, names: Sequence[str]
) -> Dict[str, str]:
    defective, flagged = counts.true > 0, counts.predicted > 0
    total, astray = defective.sum(), np.sum(defective & flagged & (counts.shared == 0))
    missed = f"{np.sum(defective & ~flagged):,} of {total:,} defective images"
    if astray:
        missed += f", and {astray:,} flagged only in the wrong place"
    rows = {
        "Missed defects": missed,
        "False alarms": f"{np.sum(~defective & flagged):,} of {np.sum(~defective):,} clean images",
        "Flagged is": point.describe(),
    }
    for name in names:
        if len(names) > 1 and f"class_dice/{name}" in metrics:
            rows[f"Dice of {name}"] = f"{metrics[f'class_dice/{name}']:.4f}"
    return rows


def _curve(counts: PixelCounts, point: OperatingPoint) -> Chart:
    columns = [
        _metrics(PixelCounts(*(each[:, at] for each in counts))) for at in range(len(THRESHOLDS))
    ]
    series = {
        TITLES[key]: [(threshold, one[key]) for threshold, one in zip(THRESHOLDS, columns)]
        for key in ("true_positive_rate", "true_negative_rate", "dice_defective")
        if columns[0][key] is not None
    }
    area = f", for regions of at least {point.min_area:,} pixels" if point.min_area > 1 else ""
    return Chart(f"Held-out images at other thresholds{area}", "threshold", series)


def _table(samples: Sequence[Sample], counts: PixelCounts, highest: np.ndarray) -> List[Tuple]:
    rows: List[Tuple] = [_COLUMNS]
    areas = counts.true.astype(int), counts.predicted.astype(int)
    for sample, dice, true, flagged, probability in zip(samples, counts.dice(), *areas, highest):
        verdict, shown_dice = _VERDICTS[true > 0, flagged > 0], round(dice, 4) if true else ""
        rows.append((sample.name, verdict, shown_dice, true, flagged, round(probability, 4)))
    return rows


def _mean(values: np.ndarray) -> Optional[float]:
    return float(values.mean()) if values.size else None
