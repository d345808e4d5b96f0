"""The Estimator model function of Flow++."""

import math
from typing import Any, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.arguments import require_choice
from gradwire.estimators.flow.initialization import Initialization
from gradwire.estimators.flow.likelihood import FlowModel, ImageKeys, dtype_of, with_a_row
from gradwire.estimators.flow.params import TRAINING_DEFAULTS, check_settings
from gradwire.estimators.flow.weight_averages import WeightAverages
from gradwire.estimators.image_inputs import images_of
from gradwire.graphs import HOST
from gradwire.models.flow.base import VarConfig
from gradwire.models.flow.flowpp import bits_per_dim
from gradwire.models.randomness import keyed_randomness
from gradwire.training.batch_count import BatchCount
from gradwire.training.minimization import communicator_in
from gradwire.training.train_op import compressor_rate_factor, train_step

GRADIENT_NORM, LEARNING_RATE = "gradient_norm", "scheduled_learning_rate"
"""The names of two ops of a training step."""

_Modes = tf.estimator.ModeKeys
_ADAM_EPSILON = 1e-8


def flow_model_fn(
    features: Any, labels: Any, mode: str, params: Mapping[str, Any]
) -> tf.estimator.EstimatorSpec:
    """A model function for TRAIN, EVAL and PREDICT. docs/flow.md lists the parameters.

    Its loss is in bits per dimension. EVAL and PREDICT use the averages of the weights.

    Args:
        features: NHWC images of whole numbers from 0 to 255, alone or under the key "image". Only
            the batch size may be unknown, and a batch may be empty.
        labels: not used.
    """
    require_choice("mode", mode, (_Modes.TRAIN, _Modes.EVAL, _Modes.PREDICT))
    # Inference is in float32 by default, so that an export runs well on any host.
    shared = {"seed": 0, "precision": "fp32", "inference_precision": "fp32"}
    params = {**TRAINING_DEFAULTS, **shared, **(params or {})}
    check_settings(params)
    images = _checked_images(features)
    if mode == _Modes.TRAIN:
        return _training_spec(images, params)
    padded, count = with_a_row(images)
    vcfg = VarConfig(ema=WeightAverages(), dtype=dtype_of(params["inference_precision"]))
    bound = FlowModel(params).bound(padded, vcfg, ImageKeys(padded, params["seed"]))
    bits = bits_per_dim(bound.log_likelihood[:count], images.shape[1:].num_elements())
    if mode == _Modes.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"bits_per_dim": bits})
    loss = tf.div_no_nan(tf.reduce_sum(bits), tf.cast(count, tf.float32))
    metrics = {"bits_per_dim": tf.metrics.mean(bits)}
    return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)


def _training_spec(images: tf.Tensor, params: Mapping[str, Any]) -> tf.estimator.EstimatorSpec:
    model, averages, batches = FlowModel(params), WeightAverages(), BatchCount(params["seed"])
    padded, count = with_a_row(images)
    vcfg = VarConfig(dtype=dtype_of(params["precision"]))
    with keyed_randomness(batches.key):
        bound = model.bound(padded, vcfg, batches.key, params["dropout_rate"])
    dimensions = images.shape[1:].num_elements()
    loss = bits_per_dim(tf.reduce_mean(bound.log_likelihood), dimensions)

    params = {**params, "grace": communicator_in(params)}
    scheduled_rate = tf.identity(_learning_rate(params), LEARNING_RATE)
    rate = scheduled_rate * compressor_rate_factor(params)
    # Flow++ minimises nats per image, whose gradients overflow float16 at any usual loss scale.
    # With Adam's epsilon and the clipping norm converted, bits per dimension give the same steps.
    nats = dimensions * math.log(2)
    step = train_step(
        tf.train.AdamOptimizer(rate, epsilon=_ADAM_EPSILON / nats),
        tf.cast(count > 0, tf.float32) * loss,
        {**params, "loss_scale": params["scale_loss"] or params.get("loss_scale")},
        max_norm=params["max_grad_norm"] / nats or math.inf,
        gradient_scale=params["scale_grad"] or 1.0,
    )
    gradient_norm = tf.multiply(step.gradient_norm, nats, GRADIENT_NORM)
    with tf.device(HOST):
        tf.summary.scalar("gnorm", gradient_norm)
        tf.summary.scalar("lr", scheduled_rate)
    train_op = averages.update_after(
        step.op, tf.trainable_variables(), params["ema_decay"], step.applied
    )
    initialization = Initialization(
        model, averages, images, params["init_batch_size"], params["seed"]
    )
    return tf.estimator.EstimatorSpec(
        _Modes.TRAIN,
        loss=tf.identity(step.loss, "train_loss"),
        train_op=batches.advance_after(train_op),
        training_hooks=[initialization],
    )


def _learning_rate(params: Mapping[str, Any]) -> tf.Tensor:
    step, schedule = tf.train.get_or_create_global_step(), params.get("lr_schedule")
    if schedule is not None:
        with tf.device(HOST):
            rate = tf.py_func(lambda number: np.float32(schedule(int(number))), [step], tf.float32)
        return tf.reshape(rate, [])
    rate = float(params["learning_rate"])
    if params["learning_rate_decay_steps"]:
        rate = tf.train.cosine_decay(
            rate, step, params["learning_rate_decay_steps"], params["learning_rate_final_share"]
        )
    warmed = tf.cast(step + 1, tf.float32) / max(1, params["learning_rate_warmup_steps"])
    return rate * tf.minimum(warmed, 1.0)


def _checked_images(features: Any) -> tf.Tensor:
    images = images_of(features)
    levels = tf.cast(images, tf.float32)
    if images.dtype == tf.uint8:
        return levels
    # Normalised images would train without complaint, to a figure that means nothing.
    are_levels = tf.reduce_all(tf.equal(levels, tf.clip_by_value(tf.round(levels), 0, 255)))
    message = "A flow's images must hold whole numbers from 0 to 255."
    with tf.control_dependencies([tf.Assert(are_levels, [message])]):
        return tf.identity(levels)
