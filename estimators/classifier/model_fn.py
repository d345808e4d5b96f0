"""One Estimator model function for All-CNN, the MNIST network and tf-slim's networks."""

from typing import Any, Callable, Dict, Mapping, Optional, Tuple

import tensorflow.compat.v1 as tf

from gradwire.arguments import require_choice
from gradwire.errors import UsageError
from gradwire.estimators.image_inputs import images_of
from gradwire.graphs import HOST
from gradwire.models.classifiers import inputs_of
from gradwire.models.network_options import NetworkOptions
from gradwire.models.precision import precision_named
from gradwire.models.randomness import RandomKey
from gradwire.models.small_networks import allcnn_logits, mnist_logits
from gradwire.training.batch_count import BatchCount
from gradwire.training.minimization import communicator_in
from gradwire.training.train_op import compressor_rate_factor, train_step

TOP = 5

OPTIMIZERS: Dict[str, Callable[[tf.Tensor], tf.train.Optimizer]] = {
    "adam": tf.train.AdamOptimizer,
    "momentum": lambda rate: tf.train.MomentumOptimizer(rate, 0.9),
    "rmsprop": tf.train.RMSPropOptimizer,
}

LOSSES: Dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "cross_entropy": lambda logits, labels: tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=labels, logits=logits
    ),
    "squared_error": lambda logits, labels: tf.reduce_mean(
        tf.squared_difference(tf.nn.softmax(logits), tf.one_hot(labels, logits.shape[1])), 1
    ),
}
"""From logits and labels to one loss for each example."""

_Modes = tf.estimator.ModeKeys
_NETWORK_PARAMS = ("network", "num_classes")
_REQUIRED_PARAMS = {
    _Modes.PREDICT: _NETWORK_PARAMS,
    _Modes.EVAL: _NETWORK_PARAMS,
    _Modes.TRAIN: (*_NETWORK_PARAMS, "learning_rate"),
}
_OPTIONAL_PARAMS = {
    "optimizer": "adam",
    "loss": "cross_entropy",
    "weight_decay": 0.0,
    "learning_rate_decay_steps": 0,
    "learning_rate_final_share": 0.0,
    "precision": "fp32",
    "seed": 0,
}
_OWN_NETWORKS = {"allcnn": allcnn_logits, "mnist": mnist_logits}


def classifier_model_fn(
    features: Any, labels: Optional[tf.Tensor], mode: str, params: Mapping[str, Any]
) -> tf.estimator.EstimatorSpec:
    """A model function for TRAIN, EVAL and PREDICT. docs/classifiers.md lists the parameters.

    Args:
        features: normalised float NHWC images, alone or under the key "image". Only the batch size
            may be unknown. A training batch may be empty: its loss and gradients are 0.
        labels: one integer class for each image.
    """
    require_choice("mode", mode, _REQUIRED_PARAMS)
    missing = [key for key in _REQUIRED_PARAMS[mode] if key not in (params or {})]
    if missing:
        raise UsageError(f"classifier_model_fn needs params {', '.join(missing)} in {mode} mode.")
    params = {**_OPTIONAL_PARAMS, **params}
    require_choice("loss", params["loss"], LOSSES)
    images = _checked_images(features, params["network"])
    if mode == _Modes.PREDICT:
        # Plain float32, so that an export runs well on any host.
        logits = _logits(images, {**params, "precision": "fp32"}, None)
        outputs = {"classes": tf.argmax(logits, 1), "probabilities": tf.nn.softmax(logits)}
        return tf.estimator.EstimatorSpec(mode, outputs)
    build = _training_spec if mode == _Modes.TRAIN else _evaluation_spec
    return build(images, _checked_labels(labels), params)


def _training_spec(
    images: tf.Tensor, labels: tf.Tensor, params: Mapping[str, Any]
) -> tf.estimator.EstimatorSpec:
    images, labels, has_examples = _with_a_row(images, labels)
    batches = BatchCount(params["seed"])
    logits = _logits(images, params, batches.key)
    loss = tf.reduce_mean(LOSSES[params["loss"]](logits, labels))
    if params["weight_decay"]:
        kernels = [variable for variable in tf.trainable_variables() if variable.shape.ndims > 1]
        loss += params["weight_decay"] * tf.add_n([tf.nn.l2_loss(kernel) for kernel in kernels])
    accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32))
    weight = tf.cast(has_examples, tf.float32)

    params = {**params, "grace": communicator_in(params)}
    step = train_step(_optimizer(params), weight * loss, params, has_examples=has_examples)
    # Estimator and the training loop add the summary `loss`. Hooks can log both by these names.
    with tf.device(HOST):
        tf.summary.scalar("train-accuracy", tf.identity(weight * accuracy, "train_accuracy"))
    return tf.estimator.EstimatorSpec(
        _Modes.TRAIN,
        loss=tf.identity(step.loss, "train_loss"),
        train_op=batches.advance_after(step.op),
    )


def _evaluation_spec(
    images: tf.Tensor, labels: tf.Tensor, params: Mapping[str, Any]
) -> tf.estimator.EstimatorSpec:
    logits = _logits(images, params, None)
    metrics = {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}
    if params["num_classes"] > TOP:
        # Not `in_top_k`, which counts every tie as a hit.
        best = tf.cast(tf.nn.top_k(logits, TOP).indices, tf.int64)
        hits = tf.reduce_any(tf.equal(best, labels[:, None]), 1)
        metrics["top_5_accuracy"] = tf.metrics.mean(tf.cast(hits, tf.float32))
    loss = tf.reduce_mean(LOSSES[params["loss"]](logits, labels))
    return tf.estimator.EstimatorSpec(_Modes.EVAL, loss=loss, eval_metric_ops=metrics)


def _logits(images: tf.Tensor, params: Mapping[str, Any], key: Optional[RandomKey]) -> tf.Tensor:
    given = {
        name: params[name]
        for name in ("dropout_rate", "batch_norm_momentum", "width")
        if name in params
    }
    precision = precision_named(params["precision"])
    options = NetworkOptions(params["num_classes"], key, precision, **given)
    if params["network"] in _OWN_NETWORKS:
        return _OWN_NETWORKS[params["network"]](images, options)
    from gradwire.models.slim_networks import slim_logits  # The others need not wait for tf-slim.

    return slim_logits(params["network"], images, options)


def _with_a_row(images: tf.Tensor, labels: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Puts a blank image into an empty batch, whose means would be NaN. Says if it had any."""
    if tf.dimension_value(images.shape[0]):
        return images, labels, tf.constant(True)
    has_examples = tf.shape(images)[0] > 0
    blanks = tf.cast(~has_examples, tf.int32)
    padded = tf.concat([images, tf.zeros([blanks, *images.shape.as_list()[1:]])], 0)
    return padded, tf.pad(labels, [[0, blanks]]), has_examples


def rate_factor(params: Mapping[str, Any]) -> float:
    return compressor_rate_factor(params) if params["optimizer"] == "adam" else 1.0


def _optimizer(params: Mapping[str, Any]) -> tf.train.Optimizer:
    require_choice("optimizer", params["optimizer"], OPTIMIZERS)
    rate = float(params["learning_rate"]) * rate_factor(params)
    length, final_share = params["learning_rate_decay_steps"], params["learning_rate_final_share"]
    if length:
        step = tf.train.get_or_create_global_step()
        rate = tf.train.cosine_decay(rate, step, length, final_share)
    return OPTIMIZERS[params["optimizer"]](rate)


def _checked_images(features: Any, network: str) -> tf.Tensor:
    smallest = inputs_of(network).smallest_size
    images = images_of(features)
    if not images.dtype.is_floating:
        raise UsageError(f"The images must be normalised floats; got {images.dtype.name}.")
    if min(images.shape.as_list()[1:3]) < smallest:
        raise UsageError(
            f"{network} needs images of at least {smallest}x{smallest}; got {images.shape}."
        )
    return tf.cast(images, tf.float32)


def _checked_labels(labels: Optional[tf.Tensor]) -> tf.Tensor:
    tensor = None if labels is None else tf.convert_to_tensor(labels)
    if tensor is None or not tensor.dtype.is_integer or not tensor.shape.is_compatible_with([None]):
        raise UsageError(f"The labels must be one integer class for each image; got {labels}.")
    return tf.cast(tensor, tf.int64)
