"""Finds the loss scale of gradients on their way into an exchange.

Residuals outlive a step, and a dynamic scale changes between steps, so gradients are unscaled
before they meet the state, and scaled again afterwards for the wrapper that expects it.
"""

import inspect
import math
import warnings
from typing import Any, Optional

import tensorflow.compat.v1 as tf

from gradwire.compression import arguments
from gradwire.compression.engine.transaction import Options
from gradwire.errors import GradwireWarning
from gradwire.graphs import upstream
from gradwire.optimizers.loss_scale import LossScaleOptimizer

_SOURCES = ("VariableV2", "VarHandleOp", "Placeholder", "PlaceholderWithDefault")
_READS = ("Identity", "Cast", "ReadVariableOp")

# Losses are weighted by small constants for many reasons, and by large powers of two for one.
_SMALLEST_FIXED_SCALE = 128


def in_unscaled_units(options: Options, scale: Any) -> Options:
    """`scale` is None, a number, a tensor, or a function that returns one."""
    if scale is None:
        return options
    scale = scale() if callable(scale) else scale
    if not tf.is_tensor(scale):
        scale = arguments.positive("loss_scale", scale)
    scale = tf.cast(scale, tf.float32)
    return options._replace(prescale=options.prescale / scale, postscale=options.postscale * scale)


def enclosing_scale() -> Optional[tf.Tensor]:
    """The scale of the loss-scale optimizers whose `compute_gradients` is calling the caller.

    TensorFlow's wrappers pass on nothing but the scaled loss, so the call stack is the only place
    where they can be identified for certain.
    """
    scales = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "compute_gradients":
            wrapper = frame.f_locals.get("self")
            scale = _scale_of(wrapper)
            if scale is not None:
                scales[id(wrapper)] = tf.cast(scale, tf.float32)
        frame = frame.f_back
    return tf.reduce_prod(list(scales.values())) if scales else None


def _scale_of(wrapper: Any) -> Optional[tf.Tensor]:
    if isinstance(wrapper, LossScaleOptimizer):
        return wrapper.loss_scale
    if isinstance(wrapper, tf.train.experimental.MixedPrecisionLossScaleOptimizer):
        return wrapper._loss_scale()
    # Naming tf.contrib's class would import all of tf.contrib.
    manager = getattr(wrapper, "_loss_scale_manager", None)
    return None if manager is None else manager.get_loss_scale()


def warn_if_loss_is_scaled(loss: Any, grad_loss: Any) -> None:
    factors = [grad_loss] if tf.is_tensor(grad_loss) else []
    if isinstance(loss, tf.Tensor) and loss.op.type == "Mul":
        factors += loss.op.inputs
    for factor in factors:
        if _looks_like_a_scale(tf.convert_to_tensor(factor)):
            _warn(f"The loss is multiplied by {factor.name}", "DistributedOptimizer")
            return


def warn_if_gradient_is_scaled(gradient: Any) -> None:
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


def _is_reciprocal(op: tf.Operation, scales: Any) -> bool:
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
    warnings.warn(
        f"{observation}, which looks like a loss scale that gradwire cannot follow. Residuals "
        f"would be kept in scaled units, and be wrong whenever the scale changes. Pass it as "
        f"{function}(..., loss_scale=scale), or use gradwire.tensorflow.LossScaleOptimizer. If it "
        "is not a loss scale, pass loss_scale=1.",
        GradwireWarning,
        stacklevel=4,
    )
