"""The training op of a model function: exchange, loss scaling, and their guards."""

import math
import re
from typing import Any, List, Mapping, NamedTuple, Optional, Sequence, Union

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.collectives import stop_vote
from gradwire.collectives.group import Group, collective_name
from gradwire.compat import GradsAndVars
from gradwire.compression import Communicator, grace_from_params
from gradwire.compression.engine.traffic import bytes_of
from gradwire.errors import UsageError, warn
from gradwire.graphs import HOST, all_finite, op_of, per_graph, recording_ops, upstream
from gradwire.optimizers.bypass import is_exchange
from gradwire.optimizers.loss_scale import LossScaleOptimizer
from gradwire.optimizers.rules.rule import Rule, Step, Update
from gradwire.optimizers.rules.wrappers import slots_of, with_gradients
from gradwire.optimizers.wrapper import OptimizerWrapper, as_train_op
from gradwire.rank_state import rank_state
from gradwire.sparse import Gradient, is_sparse, values_of
from gradwire.training import global_step
from gradwire.training.moving_statistics import updates_if
from gradwire.training.sync import rule_in

MAX_SKIPS_IN_A_ROW = 50
INITIAL_LOSS_SCALE = 2.0**32

_DIVERGED = "Training has diverged: "


class TrainStep(NamedTuple):
    op: tf.Operation
    loss: tf.Tensor
    """The mean over ranks, or under pair averaging this rank's. It is 0 where loss scaling skips a
    step that has none, since Estimator ends a job at a NaN loss."""
    applied: tf.Tensor
    """False in a step that loss scaling skips."""
    gradient_norm: Optional[tf.Tensor]
    """Of the gradient that is applied, before it is clipped. Only with `max_norm`."""


class Minimization(NamedTuple):
    """One call of `minimize`: the step that its rule has built, and what a loop needs beside it."""

    step: Step
    rule: Rule
    loss: tf.Tensor
    """As in `TrainStep`."""
    has_heard_notice: tf.Tensor
    """Whether a rank that takes this step had given notice to stop."""
    row_bytes: tf.Tensor
    """The part of `step.traffic.dense` that is rows of embeddings."""
    scaler: Optional[LossScaleOptimizer]
    increment: Optional[tf.Operation]
    """The op that increments the global step, if it has one."""
    slots: List[tf.Variable]
    """The variables that the optimizer has made."""
    own_loss: tf.Tensor
    own_gradients: GradsAndVars
    """Before any exchange, in the units of the compressor's memory."""


class _Minimizations(List[Minimization]):
    """One graph's. An `EstimatorSpec` has room for an op alone, so the rest is looked up here."""


def minimizations_in(train_op: Union[tf.Operation, tf.Tensor]) -> List[Minimization]:
    """The calls whose steps run when `train_op` does.

    The call that increments the global step comes first. If several do, that is the latest of them.
    """
    ops = upstream([op_of(train_op)])
    found = [each for each in per_graph(_Minimizations) if each.step.op in ops]
    if not found:
        raise UsageError(
            "model_fn's train_op exchanges no gradients, so each rank would train alone. Write "
            "train_op=gradwire.estimators.minimize(optimizer, loss, params)."
        )
    counting = [each for each in found if each.increment is not None][-1:]
    return counting + [each for each in found if not any(each is one for one in counting)]


def communicator_in(params: Mapping[str, Any]) -> Communicator:
    """The one that `params["grace"]` is or describes. By default it does not compress."""
    grace = params.get("grace") or {}
    return grace if isinstance(grace, Communicator) else grace_from_params(grace)


def compressor_rate_factor(params: Mapping[str, Any]) -> float:
    """What the compressor advises to multiply Adam's learning rate by."""
    return float(getattr(communicator_in(params).compressor, "learning_rate_factor", 1.0))


def minimize(
    optimizer: tf.train.Optimizer, loss: tf.Tensor, params: Mapping[str, Any], **options: Any
) -> tf.Operation:
    """In place of `optimizer.minimize(loss, global_step)`: the op of `train_step`."""
    return train_step(optimizer, loss, params, **options).op


def train_step(
    optimizer: tf.train.Optimizer,
    loss: tf.Tensor,
    params: Mapping[str, Any],
    *,
    var_list: Optional[Sequence[tf.Variable]] = None,
    increments_step: bool = True,
    has_examples: Union[bool, tf.Tensor] = True,
    max_norm: Optional[float] = None,
    max_own_norm: Optional[float] = None,
    gradient_scale: float = 1.0,
) -> TrainStep:
    """Minimises the ranks' mean loss, and increments the global step.

    The op also runs the graph's `UPDATE_OPS`, which change nothing in a step that is not applied.

    Args:
        params: `grace` is a communicator or a dict for `grace_from_params`, by default no
            compression. `loss_scale` is "dynamic", a number or None. `sync` is "sgd", "updates",
            "averaging", "pair" or "adaptive", with the parameters in `SYNC_PARAMS`.
        var_list: the variables to train, by default all trainable ones.
        increments_step: false leaves the step and `UPDATE_OPS` to another of the step's optimizers,
            such as a GAN's second, or else to the job.
        has_examples: false where this rank's batch is a blank that must move no statistic.
        max_norm: clips the global norm of the gradient that is applied, in its true units: the
            ranks' mean, or under model averaging this rank's own.
        max_own_norm: clips this rank's gradient before the exchange, so that a rare large one does
            not fill the compressor's residual for many steps.
        gradient_scale: multiplies the gradients for the exchange alone.
    """
    optimizer = given = _GivenOptimizer(optimizer)
    scale, scaler = params.get("loss_scale", "none"), None
    if scale not in (None, "none"):
        optimizer = scaler = LossScaleOptimizer(optimizer, scale, INITIAL_LOSS_SCALE)
    grace = communicator_in(params)
    rule = rule_in(params, grace)
    own = optimizer.compute_gradients(loss, var_list)
    if max_own_norm is not None:
        own = _clipped(own, tf.global_norm([gradient for gradient, _ in own]), max_own_norm)
    if gradient_scale != 1:
        own = _times(own, gradient_scale)
    gradients, variables = with_gradients(own)
    _warn_of_unused_patterns(grace)
    step_count = tf.train.get_or_create_global_step()
    counted = step_count if increments_step else None
    first_variable = min(variable.name for variable in variables)
    outcomes = _share_outcomes(loss, gradients, first_variable, rule)
    checks: List[tf.Operation] = []
    norms: List[tf.Tensor] = []

    def apply(gradients: List[Gradient], finite: tf.Tensor) -> tf.Operation:
        pairs = list(zip(gradients, variables))
        if gradient_scale != 1:
            pairs = _times(pairs, 1 / gradient_scale)
        if max_norm is not None:
            norms.append(tf.global_norm([gradient for gradient, _ in pairs]))
        if max_norm is not None and max_norm < math.inf:
            pairs = _clipped(pairs, norms[-1], max_norm)
        guards = [] if scaler else [_require_finite(outcomes.losses, finite, step_count, rule)]
        checks.extend(guards)
        updates = [updates_if(tf.logical_and(finite, has_examples))] if increments_step else []
        with tf.control_dependencies(guards):
            return tf.group(optimizer.apply_gradients(pairs, counted), *updates)

    update = Update(
        gradients,
        variables,
        outcomes.are_finite,
        apply,
        slots=given.variables,
        global_step=counted,
        follows_global_step=increments_step or rule.exchanges_gradients,
    )
    step = rule.step(update)
    as_train_op(step.op)

    mean_loss = tf.reduce_mean(outcomes.losses)
    if scaler is None:
        with tf.control_dependencies(checks):
            mean_loss = tf.identity(mean_loss)
    else:
        step = step._replace(op=_require_progress(step.op, scaler, step_count))
        mean_loss = tf.where(tf.is_finite(mean_loss), mean_loss, 0.0)
    rows = [each for each in gradients if is_sparse(each) and rule.exchanges_gradients]
    per_graph(_Minimizations).append(
        Minimization(
            step=step,
            rule=rule,
            loss=mean_loss,
            has_heard_notice=outcomes.has_notice,
            row_bytes=bytes_of(*rows),
            scaler=scaler,
            increment=given.count,
            slots=given.variables(),
            own_loss=loss,
            own_gradients=list(zip(gradients, variables)),
        )
    )
    return TrainStep(step.op, mean_loss, step.applied, norms[-1] if norms else None)


class _GivenOptimizer(OptimizerWrapper):
    """The user's, which must exchange nothing, and may or may not count the global step."""

    def __init__(self, optimizer: tf.train.Optimizer) -> None:
        if not isinstance(optimizer, tf.train.Optimizer):
            raise UsageError(
                f"minimize takes a tf.train.Optimizer, such as AdamOptimizer; got {optimizer!r}."
            )
        super().__init__(optimizer, "Given")
        self.count: Optional[tf.Operation] = None
        self._made: List[tf.Variable] = []

    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> GradsAndVars:
        with recording_ops() as built:
            pairs = self._optimizer.compute_gradients(loss, *args, **kwargs)
        _refuse_exchanges(built)
        return list(pairs)

    def apply_gradients(
        self, grads_and_vars: Any, step: Any = None, name: Any = None
    ) -> tf.Operation:
        earlier = len(tf.global_variables())
        with recording_ops() as built:
            op = self._optimizer.apply_gradients(grads_and_vars, step, name)
        _refuse_exchanges(built)
        self._made = tf.global_variables()[earlier:]
        if step is None:
            return op
        counts = [one for one in global_step.counts_among(built) if not compat.is_nested(one)]
        self.count = counts[-1] if counts else global_step.count_after(op)
        return op if counts else self.count

    def variables(self) -> List[tf.Variable]:
        """Also those that it has made without telling its base class."""
        return list({each.name: each for each in slots_of(self._optimizer) + self._made}.values())


def _refuse_exchanges(built: Sequence[tf.Operation]) -> None:
    """The model may have collectives of its own, as SyncBatchNormalization does."""
    if any(is_exchange(op) and not compat.is_of_a_gradient(op) for op in built):
        raise UsageError("minimize exchanges the gradients itself. Leave DistributedOptimizer out.")


def _warn_of_unused_patterns(grace: Communicator) -> None:
    sparsifier = getattr(grace.compressor, "sparsifier", grace.compressor)
    names = [variable.name for variable in tf.trainable_variables()]
    for pattern in getattr(sparsifier, "ratio_by_name", ()):
        if not any(re.search(pattern, name) for name in names):
            warn(
                f"ratio_by_name has {pattern!r}, which is in no weight's name. They are like "
                f"{', '.join(names[:3])}.",
                stacklevel=3,
            )


def _require_progress(
    op: tf.Operation, scaler: LossScaleOptimizer, step: tf.Variable
) -> tf.Operation:
    with tf.control_dependencies([op]):
        skips = scaler.skipped_in_a_row.read_value()
    return _require(
        skips < MAX_SKIPS_IN_A_ROW,
        f"{MAX_SKIPS_IN_A_ROW} steps in a row overflowed at step {{}}, the last at a loss scale of "
        "{}. Lower the learning rate, or a fixed loss scale.",
        step,
        scaler.loss_scale,
    )


def divergence_in(error: tf.errors.OpError) -> Optional[str]:
    """The message of the guard that raised `error`, if one did."""
    match = re.search(rf"\[({_DIVERGED}.*)\]", error.message)
    return match.group(1) if match else None


class _Outcomes(NamedTuple):
    """Of the ranks that take a step together."""

    losses: tf.Tensor
    are_finite: tf.Tensor
    """Whether all their gradients are. True where the exchange of the gradients will tell."""
    has_notice: tf.Tensor


def _share_outcomes(
    loss: tf.Tensor, gradients: List[Gradient], first_variable: str, rule: Rule
) -> _Outcomes:
    finite = True if rule.exchanges_gradients else all_finite(map(values_of, gradients))
    loss = tf.reshape(tf.cast(loss, tf.float32), [])
    rows = tf.stack([loss, tf.cast(finite, tf.float32), stop_vote.own_notice()])[None]
    if not rule.is_asynchronous:
        key = rank_state().tensor_names.claim(object(), f"losses of {first_variable}")
        # Gathered, not summed: Horovod could fuse a sum with the gradients', and reorder theirs.
        rows = Group().allgather(rows, collective_name(key))
    losses, are_finite, notices = tf.unstack(rows, 3, axis=1)
    return _Outcomes(losses, tf.reduce_all(are_finite > 0), tf.reduce_any(notices > 0))


def _clipped(pairs: GradsAndVars, norm: tf.Tensor, max_norm: float) -> GradsAndVars:
    """Not `clip_by_global_norm`, which makes NaN of finite gradients whose norm overflows."""
    return _times(pairs, tf.minimum(1.0, max_norm / norm))


def _times(pairs: GradsAndVars, factor: Union[float, tf.Tensor]) -> GradsAndVars:
    return [
        (None if gradient is None else tf.scalar_mul(factor, gradient), variable)
        for gradient, variable in pairs
    ]


def _require_finite(
    losses: tf.Tensor, gradients_finite: tf.Tensor, step: tf.Tensor, rule: Rule
) -> tf.Operation:
    remedy = "Lower the learning rate, or use loss scaling, which skips such steps."
    rank = tf.argmin(tf.cast(tf.is_finite(losses), tf.int32))
    finite_losses = _require(
        tf.is_finite(losses[rank]),
        f"the loss of rank {{}} is {{}} at step {{}}. {remedy}",
        rank + (Group().rank if rule.is_asynchronous else 0),
        losses[rank],
        step,
    )
    with tf.control_dependencies([finite_losses]):
        return _require(gradients_finite, f"a gradient is Inf or NaN at step {{}}. {remedy}", step)


def _require(condition: tf.Tensor, template: str, *values: tf.Tensor) -> tf.Operation:
    with tf.device(HOST):
        message = tf.strings.format(_DIVERGED + template, values)
        return tf.raw_ops.Assert(condition=condition, data=[message], summarize=1)
