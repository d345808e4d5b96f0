"""`minimize`: the training op of a model function that is written for gradwire."""

import math
from typing import Any, List, Mapping, NamedTuple, Optional, Sequence, Union

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.compat import GradsAndVars
from gradwire.errors import UsageError
from gradwire.graphs import per_graph, recording_ops
from gradwire.optimizers.backprops import BackpropLog
from gradwire.optimizers.bypass import is_exchange
from gradwire.optimizers.loss_scale import LossScaleOptimizer
from gradwire.optimizers.rules.wrappers import slots_of, with_gradients
from gradwire.optimizers.wrapper import OptimizerWrapper
from gradwire.sparse import times
from gradwire.training import global_step
from gradwire.training.accumulation import Accumulation
from gradwire.training.minimization import (
    INITIAL_LOSS_SCALE,
    Descent,
    Minimizations,
    build_minimization,
    communicator_in,
    loss_scale_in,
)
from gradwire.training.moving_statistics import updates_if
from gradwire.training.own_exchange import OwnExchange


class TrainStep(NamedTuple):
    op: tf.Operation
    loss: tf.Tensor
    """The mean over ranks, or under pair averaging this rank's. It is 0 where loss scaling skips a
    step that has none, since Estimator ends a job at a NaN loss."""
    applied: tf.Tensor
    """False in a step that loss scaling skips."""
    gradient_norm: Optional[tf.Tensor]
    """Of the gradient that is applied, before it is clipped. Only with `max_norm`."""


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
    scale, scaler = loss_scale_in(params), None
    if scale is not None:
        optimizer = scaler = LossScaleOptimizer(optimizer, scale, INITIAL_LOSS_SCALE)
    built, own_exchange = per_graph(Minimizations), OwnExchange(BackpropLog())
    with own_exchange.left_out():
        gradients, variables = with_gradients(optimizer.compute_gradients(loss, var_list))
    means = Accumulation(loss, list(zip(gradients, variables)), built.batches)
    own = means.pairs
    if max_own_norm is not None:
        own = _clipped(own, tf.global_norm([gradient for gradient, _ in own]), max_own_norm)
    own = _times(own, gradient_scale)
    counted = tf.train.get_or_create_global_step() if increments_step else None
    norms: List[tf.Tensor] = []

    def apply(pairs: GradsAndVars, finite: tf.Tensor) -> tf.Operation:
        pairs = _times(pairs, 1 / gradient_scale)
        if max_norm is not None:
            norms.append(tf.global_norm([gradient for gradient, _ in pairs]))
        if max_norm is not None and max_norm < math.inf:
            pairs = _clipped(pairs, norms[-1], max_norm)
        updates = []
        if increments_step:
            updates.append(updates_if(tf.logical_and(means.in_each_batch(finite), has_examples)))
        return tf.group(optimizer.apply_gradients(pairs, counted), *updates)

    own_grace = own_exchange.grace_of(variables)
    descent = Descent(own, means, apply, given.variables, scaler, counted, own_grace)
    result = build_minimization(descent, params)._replace(increment=given.count)
    built.all.append(result)
    return TrainStep(result.step.op, result.loss, result.step.applied, norms[-1] if norms else None)


class _GivenOptimizer(OptimizerWrapper):
    """The user's, which may or may not count the global step."""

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
            pairs = list(self._optimizer.compute_gradients(loss, *args, **kwargs))
        _refuse_exchanges(built)
        return pairs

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
        raise UsageError(
            "minimize exchanges the gradients itself, and cannot take the place of this "
            "optimizer's exchange. Give it the optimizer that this one wraps, and choose the rule "
            'with params["sync"].'
        )


def _clipped(pairs: GradsAndVars, norm: tf.Tensor, max_norm: float) -> GradsAndVars:
    """Not `clip_by_global_norm`, which makes NaN of finite gradients whose norm overflows."""
    return _times(pairs, tf.minimum(1.0, max_norm / norm))


def _times(pairs: GradsAndVars, factor: Union[float, tf.Tensor]) -> GradsAndVars:
    return [(times(gradient, factor), variable) for gradient, variable in pairs]
