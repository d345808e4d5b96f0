"""Finds the loss-scale optimizers around an exchange, and the scale of its gradients.

Residuals outlive a step, and a dynamic scale changes between steps, so gradients are unscaled
before they meet the state, and scaled again afterwards for the wrapper that expects it.
"""

import math
from typing import Callable, List, Optional, Set, Union

import tensorflow.compat.v1 as tf

from gradwire import arguments, compat
from gradwire.compat import Optimizer
from gradwire.compression.engine.transaction import ExchangeOptions
from gradwire.errors import warn
from gradwire.graphs import upstream
from gradwire.optimizers.loss_scale import LossScaleOptimizer

LossScale = Union[None, float, tf.Tensor, Callable[[], tf.Tensor]]

_SOURCES = ("VariableV2", "VarHandleOp", "Placeholder", "PlaceholderWithDefault")
_READS = ("Identity", "Cast", "ReadVariableOp")

# Losses are weighted by small constants for many reasons, and by large powers of two for one.
_SMALLEST_FIXED_SCALE = 128


def in_unscaled_units(options: ExchangeOptions, scale: LossScale) -> ExchangeOptions:
    if scale is None:
        return options
    scale = scale() if callable(scale) else scale
    if not tf.is_tensor(scale):
        scale = arguments.positive("loss_scale", scale)
    scale = tf.cast(scale, tf.float32)
    return options._replace(prescale=options.prescale / scale, postscale=options.postscale * scale)


def is_scaler(optimizer: object) -> bool:
    return isinstance(optimizer, LossScaleOptimizer) or compat.is_loss_scaler(optimizer)


def skips(optimizer: object) -> bool:
    """At a fixed scale, TensorFlow's own wrappers apply whatever they get."""
    return is_scaler(optimizer) and not compat.has_fixed_loss_scale(optimizer)


def scalers_calling(optimizer: Optional[Optimizer]) -> List[Optimizer]:
    """The loss-scale optimizers that are computing or applying gradients through this one.

    They pass on nothing but the scaled loss, so only the call stack identifies them for certain.
    """
    callers = {id(each): each for each in compat.callers("_gradients") if each is not optimizer}
    return list(filter(is_scaler, callers.values()))


def enclosing_scale(optimizer: Optional[Optimizer]) -> Optional[tf.Tensor]:
    """What `scalers_calling` have multiplied the loss by, if there are any."""
    scales = [tf.cast(_scale_of(scaler), tf.float32) for scaler in scalers_calling(optimizer)]
    return tf.reduce_prod(scales) if scales else None


def _scale_of(scaler: Optimizer) -> tf.Tensor:
    is_ours = isinstance(scaler, LossScaleOptimizer)
    return scaler.loss_scale if is_ours else compat.loss_scale_of(scaler)


def warn_if_loss_is_scaled(loss: object, grad_loss: Optional[tf.Tensor]) -> None:
    factors: List[tf.Tensor] = [grad_loss] if tf.is_tensor(grad_loss) else []
    if isinstance(loss, tf.Tensor) and loss.op.type == "Mul":
        factors += loss.op.inputs
    for factor in factors:
        if _looks_like_a_scale(tf.convert_to_tensor(factor)):
            _warn(f"The loss is multiplied by {factor.name}", "DistributedOptimizer")
            return


def warn_if_gradient_is_scaled(gradient: object) -> None:
    """For a lone tensor, of which all that can be seen is whether a scale went into it."""
    scales = {
        variable.op
        for variable in tf.global_variables() + tf.local_variables()
        if "scale" in variable.op.name.rsplit("/", 1)[-1].lower()
        and variable.shape.rank == 0
        and not variable.trainable
    }
    if not scales or not isinstance(gradient, (tf.Tensor, tf.IndexedSlices)):
        return
    op = gradient.op
    is_unscaled = op.type in ("Mul", "RealDiv") and _is_reciprocal(op, scales)
    used = sorted(scale.name for scale in scales & upstream([op]))
    if used and not is_unscaled:
        _warn(f"{gradient.name} is computed from {used[0]}", "allreduce")


def _is_reciprocal(op: tf.Operation, scales: Set[tf.Operation]) -> bool:
    """Whether `op` divides by one of `scales`, or multiplies by its reciprocal."""
    if op.type in ("RealDiv", "Reciprocal"):
        return _origin(op.inputs[-1]) in scales
    return op.type == "Mul" and any(
        tensor.shape.rank == 0 and _is_reciprocal(_origin(tensor), scales) for tensor in op.inputs
    )


def _origin(tensor: tf.Tensor) -> tf.Operation:
    while tensor.op.type in _READS:
        tensor = tensor.op.inputs[0]
    return tensor.op


def _looks_like_a_scale(factor: tf.Tensor) -> bool:
    if factor.shape.rank not in (0, None):
        return False
    origin = _origin(factor)
    if origin.type in _SOURCES:
        return not any(variable.op is origin for variable in tf.trainable_variables())
    value = tf.get_static_value(factor)
    return value is not None and value >= _SMALLEST_FIXED_SCALE and math.frexp(value)[0] == 0.5


def _warn(observation: str, function: str) -> None:
    warn(
        f"{observation}, which looks like a loss scale that gradwire cannot follow. Residuals "
        f"would be kept in scaled units, and be wrong whenever the scale changes. Pass it as "
        f"{function}(..., loss_scale=scale), or use gradwire.tensorflow.LossScaleOptimizer. If it "
        "is not a loss scale, pass loss_scale=1.",
        stacklevel=4,
    )
