"""Overlap scores and confusion counts at fixed thresholds.

Pixels are counted either in the graph or in NumPy. The formulas on those counts use arithmetic
operators only, so both share them.
"""

from typing import Any, Dict, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

THRESHOLDS = (0.05, 0.125, 0.25, 0.5, 0.75, 0.85, 0.95, 0.99)
HALF = THRESHOLDS.index(0.5)

_SMOOTHING = 1e-5


class PixelCounts(NamedTuple):
    """How many pixels exceed each threshold. Every field has the shape [images, thresholds]."""

    predicted: Any
    true: Any
    shared: Any

    def dice(self) -> Any:
        """Dice, which is 1 for a clean image predicted clean. The reference calls this IoU."""
        return (2 * self.shared + _SMOOTHING) / (self.predicted + self.true + _SMOOTHING)

    def iou(self) -> Any:
        """Intersection over union."""
        return (self.shared + _SMOOTHING) / (self.predicted + self.true - self.shared + _SMOOTHING)


def count_in_graph(probabilities: tf.Tensor, masks: tf.Tensor) -> PixelCounts:
    """Counts a batch of images into float32 tensors."""
    predicted = [probabilities > threshold for threshold in THRESHOLDS]
    true = [masks > threshold for threshold in THRESHOLDS]
    shared = [one & other for one, other in zip(predicted, true)]
    return PixelCounts(
        *(
            tf.stack([tf.count_nonzero(one, [1, 2, 3], dtype=tf.float32) for one in above], axis=1)
            for above in (predicted, true, shared)
        )
    )


def count_image(probabilities: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Counts one image with a mask of 0 to 255. The rows are the fields of `PixelCounts`."""
    counts = []
    for threshold in THRESHOLDS:
        predicted, true = probabilities > threshold, mask > int(255 * threshold)
        counts.append([np.count_nonzero(one) for one in (predicted, true, predicted & true)])
    return np.transpose(counts)


def confusion(flagged: Any, defective: Any) -> Dict[str, Any]:
    """Each image's part in the four counts, from 0/1 verdicts and 0/1 labels that broadcast."""
    return {
        "TP": flagged * defective,
        "TN": (1 - flagged) * (1 - defective),
        "FP": flagged * (1 - defective),
        "FN": (1 - flagged) * defective,
    }
