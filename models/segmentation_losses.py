"""Losses between predicted and true masks. Each takes (logits, masks); sums cover the batch."""

from typing import Callable, Dict

import tensorflow.compat.v1 as tf

_SMALLEST_PROBABILITY = 1e-7
_ADAPTIVE_SWITCH = 0.3
_MISS_WEIGHT, _ALARM_WEIGHT = 0.05, 0.03  # An alarm of 0.1 silences a new network for good.


def cross_entropy(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """The mean of -y ln p - (1 - y) ln(1 - p), with p kept 1e-7 away from 0 and 1."""

    def log_probability(scores: tf.Tensor) -> tf.Tensor:
        return tf.log(tf.clip_by_value(tf.sigmoid(scores), _SMALLEST_PROBABILITY, 1.0))

    # 1 - p is taken as sigmoid(-logits), since float32 cannot hold 1 - 1e-7.
    return -tf.reduce_mean(masks * log_probability(logits) + (1 - masks) * log_probability(-logits))


def squared_error(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """sum((p - y)^2) / 2."""
    return tf.nn.l2_loss(tf.sigmoid(logits) - masks)


def dice_sorensen(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """1 - (2 sum(p y) + 1) / (sum(p) + sum(y) + 1)."""
    probabilities = tf.sigmoid(logits)
    return _dice_loss(probabilities * masks, probabilities + masks)


def dice_jaccard(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """1 - (2 sum(p y) + 1) / (sum(p^2) + sum(y^2) + 1)."""
    probabilities = tf.sigmoid(logits)
    return _dice_loss(probabilities * masks, tf.square(probabilities) + tf.square(masks))


def adaptive(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """The Sorensen loss on a batch where that is below 0.3, else the mean cross-entropy."""
    dice = dice_sorensen(logits, masks)
    return tf.where_v2(dice < _ADAPTIVE_SWITCH, dice, _unclipped_entropy(logits, masks))


def dice_and_entropy(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """The Sorensen loss plus the mean cross-entropy: steadier than `adaptive` on small batches."""
    return dice_sorensen(logits, masks) + _unclipped_entropy(logits, masks)


def per_image(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    """What an inspector asks of each image, in which a small defect weighs as much as a large one.

    Beside the mean cross-entropy, an image with a defect has its own Sorensen loss, and a little
    of the cross-entropy of the defect. One without has a little of that of its worst pixel.
    """
    probabilities, axes = tf.sigmoid(logits), [1, 2, 3]
    true, overlap = tf.reduce_sum(masks, axes), tf.reduce_sum(probabilities * masks, axes)
    dice = 1 - (2 * overlap + 1) / (tf.reduce_sum(probabilities, axes) + true + 1)
    miss = tf.reduce_sum(masks * tf.nn.softplus(-logits), axes) / tf.maximum(true, 1)
    alarm = tf.nn.softplus(tf.reduce_max(logits, axes))
    each = tf.where(true >= 1, dice + _MISS_WEIGHT * miss, _ALARM_WEIGHT * alarm)
    return _unclipped_entropy(logits, masks) + tf.reduce_mean(each)


def class_entropy(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """The cross-entropy of the defects' classes, which count from 1, as a mean of images' means."""
    wanted = tf.one_hot(tf.cast(classes[..., 0], tf.int32) - 1, int(logits.shape[-1]))
    entropy = -tf.reduce_sum(wanted * tf.nn.log_softmax(logits), [1, 2, 3])
    return tf.reduce_mean(entropy / tf.maximum(tf.reduce_sum(wanted, [1, 2, 3]), 1))


def _unclipped_entropy(logits: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=masks, logits=logits))


def _dice_loss(overlap: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    return 1 - (2 * tf.reduce_sum(overlap) + 1) / (tf.reduce_sum(total) + 1)


LOSSES: Dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "x-entropy": cross_entropy,
    "l2_loss": squared_error,
    "dice_sorensen": dice_sorensen,
    "dice_jaccard": dice_jaccard,
    "adaptive_loss": adaptive,
    "dice_and_entropy": dice_and_entropy,
    "per_image": per_image,
}
