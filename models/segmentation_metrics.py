"""Overlap scores and confusion counts at fixed thresholds.

The formulas use arithmetic operators only, so the graph and NumPy share them.
"""

from typing import Any, Dict, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

THRESHOLDS = (0.05, 0.125, 0.25, 0.5, 0.75, 0.85, 0.95, 0.99)
HALF = THRESHOLDS.index(0.5)

_SMOOTHING = 1e-5


class PixelCounts(NamedTuple):
    """Each field is a number, or an array of them such as [images, thresholds]."""

    predicted: Any
    true: Any
    shared: Any

    @classmethod
    def of(cls, predicted: np.ndarray, true: np.ndarray) -> "PixelCounts":
        """Of one pair of boolean masks."""
        return cls(*(np.count_nonzero(one) for one in (predicted, true, predicted & true)))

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


def confusion(flagged: Any, defective: Any) -> Dict[str, Any]:
    """Each image's part in the four counts, from 0/1 verdicts and 0/1 labels that broadcast."""
    return {
        "TP": flagged * defective,
        "TN": (1 - flagged) * (1 - defective),
        "FP": flagged * (1 - defective),
        "FN": (1 - flagged) * defective,
    }
