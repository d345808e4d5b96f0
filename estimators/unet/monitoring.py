"""The U-Net's named tensors, summaries and metric ops. A step that fetches none computes none.

All images here are NHWC.
"""

import sys
from typing import Dict, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.graphs import HOST
from gradwire.models.segmentation_metrics import HALF, THRESHOLDS, confusion, count_in_graph

_CONFUSION_NAMES = {
    "TP": "true_positives",
    "TN": "true_negatives",
    "FP": "false_positives",
    "FN": "false_negatives",
}


def name_scalar(name: str, value: tf.Tensor) -> tf.Tensor:
    """Gives a scalar a summary, and the name `<name>_ref`."""
    with tf.device(HOST):
        tf.summary.scalar(name, value)
    return _name(name, value)


def log_variables(variables: Sequence[tf.Variable], verbosity: int) -> None:
    """From verbosity 1, prints each variable's shape; from 2, also adds a histogram summary."""
    for variable in variables:
        if verbosity >= 1:
            print(variable.op.name, variable.shape, file=sys.stderr)
        if verbosity >= 2:
            with tf.device(HOST):
                tf.summary.histogram(f"weights/{variable.op.name}", variable)


def name_outputs(
    images: tf.Tensor, probabilities: tf.Tensor, variables: Sequence[tf.Variable]
) -> None:
    """Names the tensors that exist in every mode."""
    count = sum(variable.shape.num_elements() for variable in variables)
    _name("trainable_parameters_count", tf.constant(count, tf.int64))
    _name("input_image", images)
    _name("input_image_jpeg", _jpeg(_stretch(images[:1])))
    for threshold in THRESHOLDS:
        _name(f"output_sample_ths_{threshold}", _jpeg(probabilities[:1] > threshold))
    _name_statistics("output", probabilities)


def summarize_images(images: tf.Tensor, masks: tf.Tensor, probabilities: tf.Tensor) -> None:
    """Adds image summaries of the first example."""
    shown = {"input": _stretch(images[:1]), "mask": masks[:1], "prediction": probabilities[:1]}
    for name, values in shown.items():
        with tf.device(HOST):
            tf.summary.image(name, _displayable(values), max_outputs=1)


class BatchScores:
    """Scores one batch against its masks, and names the tensors that need them."""

    def __init__(
        self, probabilities: tf.Tensor, masks: tf.Tensor, labels: Optional[tf.Tensor]
    ) -> None:
        self._counts = count_in_graph(probabilities, masks)
        self._has_defect = tf.sign(self._counts.true[:, HALF])
        labels = _name("labels", self._has_defect if labels is None else labels)
        _name("mask_image", masks)
        _name("mask_sample", _jpeg(masks[:1]))
        _name_statistics("mask", masks)
        self._dice = self._counts.dice()
        with tf.name_scope("IoU_Metrics"):
            for column, threshold in enumerate(THRESHOLDS):
                name_scalar(f"iou_score_ths_{threshold}", tf.reduce_mean(self._dice[:, column]))
        with tf.name_scope("Confusion_Matrix"):
            defective = tf.reshape(tf.cast(labels, tf.float32), [-1, 1])
            self._confusion = {
                cell: _name(_CONFUSION_NAMES[cell], tf.reduce_sum(parts, axis=0))
                for cell, parts in confusion(tf.sign(self._counts.predicted), defective).items()
            }

    def metric_ops(self) -> Dict[str, Tuple[tf.Tensor, tf.Tensor]]:
        """Means over images, not over batches, and one confusion count for each threshold."""
        metrics = {
            "dice_defective": tf.metrics.mean(self._dice[:, HALF], self._has_defect),
            "iou_defective": tf.metrics.mean(self._counts.iou()[:, HALF], self._has_defect),
        }
        for column, threshold in enumerate(THRESHOLDS):
            metrics[f"IoU_THS_{threshold}"] = tf.metrics.mean(self._dice[:, column])
        for cell, counts in self._confusion.items():
            metrics[f"Confusion_Matrix_{cell}"] = _running_total(counts)
        return metrics


def _running_total(counts: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
    total = tf.Variable(
        tf.zeros([len(THRESHOLDS)]),
        trainable=False,
        collections=[tf.GraphKeys.LOCAL_VARIABLES, tf.GraphKeys.METRIC_VARIABLES],
        name="running_total",
    )
    return tf.identity(total), tf.assign_add(total, counts)


def _name(name: str, value: tf.Tensor) -> tf.Tensor:
    return tf.identity(value, name=f"{name}_ref")


def _name_statistics(prefix: str, values: tf.Tensor) -> None:
    _name(f"{prefix}_min_val", tf.reduce_min(values))
    _name(f"{prefix}_max_val", tf.reduce_max(values))
    _name(f"{prefix}_mean_val", tf.reduce_mean(values))
    _name(f"{prefix}_std_val", tf.math.reduce_std(values))


def _stretch(images: tf.Tensor) -> tf.Tensor:
    """Spreads values over 0 to 1, since the model does not know how they were normalised."""
    lowest = tf.reduce_min(images)
    return tf.div_no_nan(images - lowest, tf.reduce_max(images) - lowest)


def _displayable(values: tf.Tensor) -> tf.Tensor:
    """Turns values from 0 to 1 into uint8 RGB, or into grey by the largest channel."""
    values = tf.cast(values, tf.float32)
    if int(values.shape[-1]) not in (1, 3):
        values = tf.reduce_max(values, axis=-1, keepdims=True)
    return tf.saturate_cast(tf.round(255 * values), tf.uint8)


def _jpeg(values: tf.Tensor) -> tf.Tensor:
    with tf.device(HOST):
        return tf.image.encode_jpeg(_displayable(values)[0], quality=100)
