"""From probabilities to a verdict: a threshold, and the smallest region that counts."""

from typing import NamedTuple, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.lazy import import_needed

THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
AREAS = (1, *(round(2 ** (power / 2)) for power in range(4, 29)))

# Beside Dice's 1. Dice alone would pay nothing for a false alarm of a few pixels.
_WEIGHT_OF_VERDICTS, _WEIGHT_OF_SILENCE = 0.5, 0.25


class OperatingPoint(NamedTuple):
    threshold: float = 0.5

    min_area: int = 1
    """In pixels of the image that touch by a side or a corner."""

    def flagged(self, probabilities: np.ndarray) -> np.ndarray:
        above = probabilities > np.float32(self.threshold)
        if self.min_area <= 1 or not above.any():
            return above
        regions, areas = _regions(above)
        return above & (areas >= self.min_area)[regions]

    def flagged_in_graph(self, probabilities: tf.Tensor) -> tf.Tensor:
        """The same in stock ops, for a batch [images, height, width]."""
        above = probabilities > self.threshold
        if self.min_area <= 1:
            return above
        pixels, regions = _regions_in_graph(above)
        areas = tf.unsorted_segment_sum(tf.ones_like(regions), regions, tf.size(regions))
        kept = tf.cast(tf.gather(areas, regions) >= self.min_area, tf.int32)
        return tf.scatter_nd(pixels, kept, tf.shape(above, out_type=tf.int64)) > 0

    def describe(self) -> str:
        area = f", in regions of at least {self.min_area:,} pixels" if self.min_area > 1 else ""
        return f"probability above {self.threshold:g}{area}"


def score_points(probabilities: np.ndarray, true: np.ndarray) -> np.ndarray:
    """[3, thresholds, areas]: one image's Dice, whether its defect is touched, and whether no
    region is false. The first two are NaN for a clean image."""
    scores = np.zeros((3, len(THRESHOLDS), len(AREAS)))
    for row, threshold in enumerate(THRESHOLDS):
        regions, areas = _regions(probabilities > np.float32(threshold))
        shared = np.bincount(regions[true], minlength=len(areas))[1:]
        counts = areas[1:] >= np.array(AREAS)[:, None]
        scores[0, row] = 2 * (counts @ shared) / np.maximum(counts @ areas[1:] + true.sum(), 1)
        scores[1, row] = counts @ shared > 0
        scores[2, row] = ~(counts & (shared == 0)).any(axis=1)
    scores[:2] *= 1 if true.any() else np.nan
    return scores


def best_point(scores: Sequence[np.ndarray]) -> OperatingPoint:
    """Few images make a ragged surface, so a point is judged together with its neighbours.

    A false region counts on a defective image too, since clean ones are often scarce.
    """
    dice, found, silent = np.nanmean(scores, axis=0)
    clean = [each[2] for each in scores if np.isnan(each[0, 0, 0])]
    passed = np.mean(clean, axis=0) if clean else silent
    worth = dice + _WEIGHT_OF_VERDICTS * (found + passed) + _WEIGHT_OF_SILENCE * silent
    for _ in range(2):
        wider = np.pad(worth, [(1, 1), (0, 0)], mode="edge")
        worth = (wider[:-2] + 2 * worth + wider[2:]).T / 4
    # Of equals, the one nearest to 0.5 and to no area.
    worth -= 1e-6 * np.abs(np.array(THRESHOLDS)[:, None] - 0.5)
    row, column = np.unravel_index(worth.round(9).argmax(), worth.shape)
    return OperatingPoint(THRESHOLDS[row], AREAS[column])


def _regions(above: np.ndarray) -> Tuple[np.ndarray, np.ndarray]:
    """Each pixel's region, and each region's area. Region 0 is the background."""
    ndimage = import_needed("scipy.ndimage", "A smallest area", "scipy")
    regions, count = ndimage.label(above, np.ones((3, 3)))
    return regions, np.bincount(regions[above], minlength=count + 1)


def _regions_in_graph(above: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
    """The places of the true pixels, and for each the index of its region's first one.

    Each round hangs every region under the lowest that it touches, so even a spiral takes few.
    """
    pixels = tf.where(above)
    count = tf.shape(pixels)[0]
    own = tf.range(count)
    bordered = tf.shape(above, out_type=tf.int64) + [0, 2, 2]
    numbers = tf.scatter_nd(pixels + [0, 1, 1], own + 1, bordered) - 1
    steps = ([0, 1, 2], [0, 2, 0], [0, 2, 1], [0, 2, 2])  # To the right, and the three below.
    others = tf.concat([tf.gather_nd(numbers, pixels + step) for step in steps], 0)
    ends = tf.boolean_mask(tf.stack([tf.tile(own, [len(steps)]), others], 1), others >= 0)

    def is_split(regions: tf.Tensor) -> tf.Tensor:
        pairs = tf.gather(regions, ends)
        return tf.reduce_any(tf.not_equal(pairs[:, 0], pairs[:, 1]))

    def merged(regions: tf.Tensor) -> tf.Tensor:
        pairs = tf.gather(regions, ends)
        lowest = tf.unsorted_segment_min(tf.reduce_min(pairs, 1), tf.reduce_max(pairs, 1), count)
        return tf.while_loop(
            lambda parents: tf.reduce_any(tf.not_equal(tf.gather(parents, parents), parents)),
            lambda parents: tf.gather(parents, parents),
            [tf.minimum(regions, lowest)],
        )

    return pixels, tf.while_loop(is_split, merged, [own])
