"""The models of the link benchmark, on generated input: a new batch each step, on each rank."""

from typing import Any, Callable, Dict, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.estimators.unet.model_fn import UNet_v1
from gradwire.models.ncf import NeuMF
from gradwire.models.precision import FLOAT32
from gradwire.models.randomness import RandomKey
from gradwire.models.segmentation_losses import LOSSES

_USERS, _ITEMS = 6040, 3706  # As in MovieLens 1M.

Feed = Callable[[np.random.RandomState], Dict[tf.Tensor, Any]]
TimedModel = Tuple[tf.Tensor, tf.train.Optimizer, Feed]
"""Its loss, its optimizer, and what draws a batch."""


def dense_layers() -> TimedModel:
    """Four of 1,024, and a batch of 32."""
    inputs = features = tf.placeholder(tf.float32, [32, 1024])
    for _ in range(4):
        features = tf.layers.dense(features, 1024, tf.nn.relu)
    loss = tf.reduce_mean((features - tf.abs(inputs)) ** 2)
    return loss, tf.train.AdamOptimizer(1e-4), lambda random: {inputs: random.randn(32, 1024)}


def unet() -> TimedModel:
    """The tiny one, on two 64 x 64 crops."""
    shape = (2, 64, 64, 1)
    images = tf.placeholder(tf.float32, shape)
    _, logits = UNet_v1().build_model(images)
    loss = LOSSES["adaptive_loss"](logits, tf.cast(images > 0.9, tf.float32))
    optimizer = tf.train.RMSPropOptimizer(1e-4, 0.9, 0.8, centered=True)
    return loss, optimizer, lambda random: {images: random.uniform(-1, 1, shape)}


def ncf() -> TimedModel:
    """With 32 factors, and a batch of 4,096."""
    users, items = (tf.placeholder(tf.int64, [4096]) for _ in range(2))
    network = NeuMF(_USERS, _ITEMS, 32, [64, 32, 16], 0.0, FLOAT32, True)
    logits = tf.reshape(
        network.logits(users, items, RandomKey("0", tf.constant(0, tf.int64))), [-1]
    )
    labels = tf.cast(tf.equal((users + items) % 5, 0), tf.float32)
    loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits))

    def feed(random: np.random.RandomState) -> Dict[tf.Tensor, Any]:
        return {users: random.randint(_USERS, size=4096), items: random.randint(_ITEMS, size=4096)}

    return loss, tf.train.AdamOptimizer(0.002), feed


MODELS = {"dense": dense_layers, "unet": unet, "ncf": ncf}
