"""The training op that every model function shares: exchange, loss scaling, and their guards."""

import math
import re
from typing import Any, List, Mapping, NamedTuple, Optional, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group, collective_name
from gradwire.compression import Communicator, grace_from_params
from gradwire.compression.engine.state import RankState
from gradwire.compression.engine.traffic import Traffic, bytes_of
from gradwire.estimators.moving_statistics import updates_if
from gradwire.estimators.sync import rule_in
from gradwire.graphs import all_finite, per_graph
from gradwire.optimizers.averaging.rule import Rule, Update
from gradwire.optimizers.averaging.wrappers import slots_of, with_gradients
from gradwire.optimizers.distributed import CompressingOptimizer
from gradwire.optimizers.gradients import Reduction
from gradwire.optimizers.loss_scale import LossScaleOptimizer
from gradwire.optimizers.wrapper import GradsAndVars, OptimizerWrapper, as_train_op
from gradwire.sparse import is_sparse, values_of

MAX_SKIPS_IN_A_ROW = 50
INITIAL_LOSS_SCALE = 2.0**32

_DIVERGED = "Training has diverged: "


class TrainStep(NamedTuple):
    op: tf.Operation
    loss: tf.Tensor
    """The mean over ranks, or under pair averaging this rank's. It is 0 where loss scaling skips a
    step that has none, since Estimator ends a job at a NaN loss."""


class Signals:
    """What the loop reports about a graph's latest training step. Get it with `per_graph`."""

    traffic: Traffic
    row_bytes: tf.Tensor
    """The part of `traffic.dense` that is rows of embeddings."""
    applied: tf.Tensor
    gradient_norm: tf.Tensor
    """Of the gradient that is applied, before it is clipped. Only with `max_norm`."""
    scaler: Optional[LossScaleOptimizer] = None


def communicator_in(params: Mapping[str, Any]) -> Communicator:
    """The one that `params["grace"]` is or describes. By default it does not compress."""
    grace = params.get("grace") or {}
    return grace if isinstance(grace, Communicator) else grace_from_params(grace)


def minimize(
    optimizer: tf.train.Optimizer,
    loss: tf.Tensor,
    params: Mapping[str, Any],
    has_examples: Union[bool, tf.Tensor] = True,
    max_norm: Optional[float] = None,
    gradient_scale: float = 1.0,
) -> TrainStep:
    """Minimises the ranks' mean loss, and increments the global step.

    The op also runs the graph's `UPDATE_OPS`, which change nothing in a step that is not applied.

    Args:
        params: `grace` is a communicator or a dict for `grace_from_params`, by default no
            compression. `loss_scale` is "dynamic", a number or None. `sync` is "sgd", "averaging",
            "pair" or "adaptive", with the parameters in `sync.PARAMETERS`.
        has_examples: false where this rank's batch is a blank that must move no statistic.
        max_norm: clips the global norm of the gradient that is applied, in its true units: the
            ranks' mean, or under model averaging this rank's own.
        gradient_scale: multiplies the gradients for the exchange alone.
    """
    scale = params.get("loss_scale", "none")
    signals = per_graph(Signals)
    signals.scaler = None
    if scale not in (None, "none"):
        optimizer = signals.scaler = LossScaleOptimizer(optimizer, scale, INITIAL_LOSS_SCALE)
    if gradient_scale != 1:
        optimizer = _ScalingOptimizer(optimizer, gradient_scale)
    grace = communicator_in(params)
    rule = rule_in(params, grace)
    if rule is None:
        optimizer = distributed = CompressingOptimizer(optimizer, Reduction(grace))
    gradients, variables = with_gradients(optimizer.compute_gradients(loss))
    step = tf.train.get_or_create_global_step()
    first_variable = min(variable.name for variable in variables)
    losses, all_well = _share_outcomes(loss, gradients, first_variable, rule)
    checks: List[tf.Operation] = []

    def apply(gradients: List[Any], finite: tf.Tensor) -> tf.Operation:
        pairs = list(zip(gradients, variables))
        if gradient_scale != 1:
            pairs = _times(pairs, 1 / gradient_scale)
        if max_norm is not None:
            pairs = _clipped(pairs, max_norm)
        guards = [] if signals.scaler else [_require_finite(losses, finite, step, rule)]
        checks.extend(guards)
        updates = updates_if(tf.logical_and(finite, has_examples))
        with tf.control_dependencies(guards):
            return tf.group(optimizer.apply_gradients(pairs, step), updates)

    if rule is None:
        signals.traffic, signals.applied = distributed.traffic, distributed._latest().finite
        whole = sum(bytes_of(each) for each in gradients if not is_sparse(each))
        signals.row_bytes = signals.traffic.dense - whole
        op = apply(gradients, signals.applied)
    else:
        update = Update(gradients, variables, all_well, apply, lambda: slots_of(optimizer), step)
        op, signals.applied, signals.traffic, _ = rule.step(update)
        signals.row_bytes = tf.constant(0, tf.int64)
        as_train_op(op)

    mean_loss = tf.reduce_mean(losses)
    if signals.scaler is None:
        with tf.control_dependencies(checks):
            return TrainStep(op, tf.identity(mean_loss))
    with tf.control_dependencies([op]):
        skips = signals.scaler._state().skipped_in_a_row.read_value()
    op = _require(
        skips < MAX_SKIPS_IN_A_ROW,
        f"{MAX_SKIPS_IN_A_ROW} steps in a row overflowed at step {{}}, the last at a loss scale of "
        "{}. Lower the learning rate, or a fixed loss scale.",
        step,
        signals.scaler.loss_scale,
    )
    return TrainStep(op, tf.where(tf.is_finite(mean_loss), mean_loss, 0.0))


def divergence_in(error: tf.errors.OpError) -> Optional[str]:
    """The message of the guard that raised `error`, if one did."""
    match = re.search(rf"\[({_DIVERGED}.*)\]", error.message)
    return match.group(1) if match else None


def _share_outcomes(
    loss: tf.Tensor, gradients: List[Any], first_variable: str, rule: Optional[Rule]
) -> Tuple[tf.Tensor, tf.Tensor]:
    """The losses of the ranks that step together, and whether all their gradients are finite."""
    # Without a rule the gradients have been exchanged, which has settled the second.
    finite = tf.constant(True) if rule is None else all_finite(map(values_of, gradients))
    outcomes = tf.stack([tf.reshape(tf.cast(loss, tf.float32), []), tf.cast(finite, tf.float32)])
    outcomes = outcomes[None]
    if rule is None or not rule.is_asynchronous:
        key = per_graph(RankState).tensor_names.claim(object(), f"losses of {first_variable}")
        # Gathered, not summed: Horovod could fuse a sum with the gradients', and reorder theirs.
        outcomes = Group().allgather(outcomes, collective_name(key))
    return outcomes[:, 0], tf.reduce_all(outcomes[:, 1] > 0)


def _clipped(pairs: GradsAndVars, max_norm: float) -> GradsAndVars:
    norm = per_graph(Signals).gradient_norm = tf.global_norm([gradient for gradient, _ in pairs])
    # Not `clip_by_global_norm`, which makes NaN of finite gradients whose norm overflows.
    return _times(pairs, tf.minimum(1.0, max_norm / norm)) if max_norm < math.inf else pairs


class _ScalingOptimizer(OptimizerWrapper):
    def __init__(self, optimizer: tf.train.Optimizer, factor: float) -> None:
        super().__init__(optimizer, "GradientScale")
        self._factor = factor

    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> GradsAndVars:
        return _times(self._optimizer.compute_gradients(loss, *args, **kwargs), self._factor)

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: Any = None
    ) -> tf.Operation:
        return self._optimizer.apply_gradients(grads_and_vars, global_step, name)


def _times(pairs: GradsAndVars, factor: Union[float, tf.Tensor]) -> GradsAndVars:
    return [
        (None if gradient is None else tf.scalar_mul(factor, gradient), variable)
        for gradient, variable in pairs
    ]


def _require_finite(
    losses: tf.Tensor, gradients_finite: tf.Tensor, step: tf.Tensor, rule: Optional[Rule]
) -> tf.Operation:
    remedy = "Lower the learning rate, or use loss scaling, which skips such steps."
    rank = tf.argmin(tf.cast(tf.is_finite(losses), tf.int32))
    finite_losses = _require(
        tf.is_finite(losses[rank]),
        f"the loss of rank {{}} is {{}} at step {{}}. {remedy}",
        rank + (Group().rank if rule and rule.is_asynchronous else 0),
        losses[rank],
        step,
    )
    with tf.control_dependencies([finite_losses]):
        return _require(gradients_finite, f"a gradient is Inf or NaN at step {{}}. {remedy}", step)


def _require(condition: tf.Tensor, template: str, *values: tf.Tensor) -> tf.Operation:
    message = tf.strings.format(_DIVERGED + template, values)
    return tf.raw_ops.Assert(condition=condition, data=[message], summarize=1)
