"""NeuMF as an Estimator model function, and as ops for a graph of the user's own."""

from typing import Any, Dict, Mapping, Optional, Tuple

import tensorflow.compat.v1 as tf

from gradwire.arguments import require_choice
from gradwire.errors import UsageError
from gradwire.estimators.ncf.params import MODEL_DEFAULTS, check_model, layer_sizes_in
from gradwire.models.ncf import NeuMF, duplicate_mask, hits_and_gains
from gradwire.models.precision import precision_named
from gradwire.sparse import densify
from gradwire.training.batch_count import BatchCount
from gradwire.training.minimization import communicator_in
from gradwire.training.train_op import (
    TrainStep,
    compressor_rate_factor,
    train_step,
)

_Modes = tf.estimator.ModeKeys
_Params = Mapping[str, Any]
_FP16_LOSS_SCALE = 8192


class _DenseAdam(tf.train.AdamOptimizer):
    """Adam moves every row of a table anyway. For a sparse gradient, it takes a dozen passes."""

    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> tf.Operation:
        pairs = [(densify(one, of.shape), of) for one, of in grads_and_vars if one is not None]
        return super().apply_gradients(pairs, *args, **kwargs)


def ncf_model_fn(
    features: Any, labels: Optional[tf.Tensor], mode: str, params: _Params
) -> tf.estimator.EstimatorSpec:
    """A model function for TRAIN, EVAL and PREDICT. docs/ncf.md lists the parameters.

    Args:
        features: equally many integers under "user" and "item". For EVAL they are rows of
            `val_batch_size` candidates with the positive last; "dup_mask" is optional.
        labels: for TRAIN, 1 for a positive and 0 for a negative.
    """
    require_choice("mode", mode, (_Modes.TRAIN, _Modes.EVAL, _Modes.PREDICT))
    params = _completed(params)
    if not isinstance(features, Mapping) or not {"user", "item"} <= set(features):
        raise UsageError('The features must be a dict with the keys "user" and "item".')
    users, items = _flat_ids("users", features["user"]), _flat_ids("items", features["item"])
    if mode == _Modes.TRAIN:
        step = _train_step(users, items, labels, params)
        return tf.estimator.EstimatorSpec(mode, loss=step.loss, train_op=step.op)
    if mode == _Modes.PREDICT:
        # Plain float32, so that an export runs well on any host.
        logits = _network({**params, "precision": "fp32"}).logits(users, items)
        outputs = {"logits": logits, "probabilities": tf.sigmoid(logits)}
        return tf.estimator.EstimatorSpec(mode, outputs)
    logits = _network(params).logits(users, items)
    if labels is None:
        width = params["val_batch_size"]
        labels = tf.equal(tf.range(tf.size(logits)) % width, width - 1)
    metrics = _metrics(logits, items, features.get("dup_mask"), params)
    return tf.estimator.EstimatorSpec(mode, loss=_loss(logits, labels), eval_metric_ops=metrics)


def ncf_model_ops(
    users: tf.Tensor,
    items: tf.Tensor,
    labels: Optional[tf.Tensor],
    dup_mask: Optional[tf.Tensor],
    params: _Params,
    mode: str = "TRAIN",
) -> Any:
    """Returns (hit rate, NDCG, eval op, train op); in EVAL mode the last is None.

    INFERENCE mode returns the logits alone. The two metrics are means over the rows that this
    rank's eval op has seen since the local variables were initialised. A `loss_scale` of None
    means dynamic scaling here, as in NVIDIA's function of this name.
    """
    require_choice("mode", mode, ("TRAIN", "EVAL", "INFERENCE"))
    params = _completed(params)
    if params["loss_scale"] is None:
        params["loss_scale"] = "dynamic"
    users, items = _flat_ids("users", users), _flat_ids("items", items)
    logits = _network(params).logits(users, items)
    if mode == "INFERENCE":
        return logits
    (hit_rate, add_hits), (ndcg, add_gains) = _metrics(logits, items, dup_mask, params).values()
    train_op = _train_step(users, items, labels, params).op if mode == "TRAIN" else None
    return hit_rate, ndcg, tf.group(add_hits, add_gains), train_op


def _completed(params: Optional[_Params]) -> Dict[str, Any]:
    given = {**MODEL_DEFAULTS, "seed": 0, **(params or {})}
    missing = [key for key in ("num_users", "num_items") if key not in given]
    if missing:
        raise UsageError(f"NCF needs params {', '.join(missing)}.")
    # Counts often come from NumPy.
    given = {
        key: one.item() if getattr(one, "shape", 1) == () else one for key, one in given.items()
    }
    given.setdefault("val_batch_size", 101)
    given.setdefault("precision", "fp16" if given.get("fp16") else "fp32")
    given.setdefault("loss_scale", _FP16_LOSS_SCALE if given["precision"] == "fp16" else "none")
    check_model(given)
    return given


def _network(params: _Params) -> NeuMF:
    return NeuMF(
        params["num_users"],
        params["num_items"],
        params["num_factors"],
        layer_sizes_in(params),
        params["dropout"],
        precision_named(params["precision"]),
        params["separate_tables"],
    )


def _flat_ids(name: str, values: Any) -> tf.Tensor:
    ids = tf.convert_to_tensor(values)
    if not ids.dtype.is_integer:
        raise UsageError(f"The {name} must be integers counted from 0; got {ids.dtype.name}.")
    return tf.reshape(tf.cast(ids, tf.int64), [-1])


def _loss(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    targets = tf.reshape(tf.cast(labels, tf.float32), tf.shape(logits))
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=targets, logits=logits)
    # A rank's batch may be empty, and its mean would be NaN.
    return tf.reduce_sum(losses) / tf.cast(tf.maximum(tf.size(losses), 1), tf.float32)


def _train_step(
    users: tf.Tensor, items: tf.Tensor, labels: Optional[tf.Tensor], params: _Params
) -> TrainStep:
    if labels is None:
        raise UsageError("Training needs labels: 1 for a positive and 0 for a negative.")
    batches = BatchCount(params["seed"])
    loss = _loss(_network(params).logits(users, items, batches.key), labels)
    params = {**params, "grace": communicator_in(params)}
    rate = params["learning_rate"] * compressor_rate_factor(params)
    adam = _DenseAdam(rate, params["beta_1"], params["beta_2"], params["epsilon"])
    step = train_step(adam, loss, params)
    return step._replace(op=batches.advance_after(step.op))


def _metrics(
    logits: tf.Tensor, items: tf.Tensor, mask: Optional[tf.Tensor], params: _Params
) -> Dict[str, Tuple[tf.Tensor, tf.Operation]]:
    rows = [-1, params["val_batch_size"]]
    mask = duplicate_mask(tf.reshape(items, rows)) if mask is None else tf.reshape(mask, rows)
    hits, gains = hits_and_gains(tf.reshape(logits, rows), mask, params["top_k"])
    return {
        "hit_rate": tf.metrics.mean(hits, name="neumf/hit_rate"),
        "ndcg": tf.metrics.mean(gains, name="neumf/ndcg"),
    }
