"""One loss's part of a training step: the exchange, the update, and the guards around them.

`minimize` in train_op.py builds one as it is called. takeover.py builds one into a graph that a
model function has made without it.
"""

import re
from typing import Any, Callable, List, Mapping, NamedTuple, Optional, Union

import tensorflow.compat.v1 as tf

from gradwire.collectives import stop_vote
from gradwire.collectives.group import Group, collective_name
from gradwire.compat import GradsAndVars
from gradwire.compression import Communicator, grace_from_params
from gradwire.compression.engine.traffic import bytes_of
from gradwire.errors import warn
from gradwire.graphs import HOST, op_of, per_graph, upstream
from gradwire.optimizers.loss_scale import LossScaler
from gradwire.optimizers.rules.rule import Rule, Step, Update
from gradwire.optimizers.rules.wrappers import with_gradients
from gradwire.optimizers.wrapper import as_train_op
from gradwire.rank_state import rank_state
from gradwire.sparse import Gradient, all_finite, is_sparse, values_of
from gradwire.training.accumulation import Accumulation
from gradwire.training.sync import rule_in

MAX_SKIPS_IN_A_ROW = 50
INITIAL_LOSS_SCALE = 2.0**32

_DIVERGED = "Training has diverged: "


class Descent(NamedTuple):
    """What a rank would do alone."""

    pairs: GradsAndVars
    """What is exchanged."""
    means: Accumulation
    apply: Callable[[GradsAndVars, tf.Tensor], tf.Operation]
    """Builds the update, from the gradients to apply and whether they are finite."""
    slots: Callable[[], List[tf.Variable]]
    scaler: Optional[LossScaler]
    """With one, `apply` skips a step that is not finite. Without, such a step ends the job."""
    global_step: Optional[tf.Variable]
    """None unless `apply` increments it."""
    own_grace: Optional[Communicator]
    """The `grace=` in the model's own code."""


class Minimization(NamedTuple):
    """The step that a rule has built of a `Descent`, and what a loop needs beside it."""

    step: Step
    rule: Rule
    grace: Communicator
    descent: Descent
    loss: tf.Tensor
    """As in `TrainStep`."""
    has_heard_notice: tf.Tensor
    """Whether a rank that takes this step had given notice to stop."""
    row_bytes: tf.Tensor
    """The part of `step.traffic.dense` that is rows of embeddings."""
    increment: Optional[tf.Operation] = None
    """The op that increments the global step, if it has one. It has run when `step.op` has."""

    @property
    def is_counted(self) -> tf.Tensor:
        """Whether the global step rises. The same on all ranks that take the step together."""
        return tf.constant(True) if self.rule.skips_alone else self.step.applied


class Minimizations:
    """One graph's. `model_fn` has no argument for the job's wishes, nor a result but one op."""

    def __init__(self) -> None:
        self.batches = 1
        """How many make one step."""
        self.prefers_own_grace = False
        """Whether the model's own `grace=` wins over `params["grace"]`."""
        self.all: List[Minimization] = []
        self.after_each_batch: List[Callable[[tf.Operation], tf.Operation]] = []
        """Each takes the op of a batch that is not a step's last, and returns the one to run."""

    def run_by(self, train_op: Union[tf.Operation, tf.Tensor]) -> List[Minimization]:
        """The one that increments the global step comes first. If several do, the latest."""
        ops = upstream([op_of(train_op)])
        found = [each for each in self.all if each.step.op in ops]
        counting = [each for each in found if each.increment is not None][-1:]
        return counting + [each for each in found if not any(each is one for one in counting)]


def communicator_in(params: Mapping[str, Any]) -> Communicator:
    """The one that `params["grace"]` is or describes. By default it does not compress."""
    grace = params.get("grace") or {}
    return grace if isinstance(grace, Communicator) else grace_from_params(grace)


def loss_scale_in(params: Mapping[str, Any]) -> Union[None, str, float]:
    scale: Union[None, str, float] = params.get("loss_scale")
    return None if scale == "none" else scale


def build_minimization(descent: Descent, params: Mapping[str, Any]) -> Minimization:
    grace = descent.own_grace
    if grace is None or (params.get("grace") and not per_graph(Minimizations).prefers_own_grace):
        grace = communicator_in(params)
    rule, scaler = rule_in(params, grace), descent.scaler
    gradients, variables = with_gradients(descent.pairs)
    _warn_of_unused_patterns(grace)
    step_count = tf.train.get_or_create_global_step()
    first_variable = min(variable.name for variable in variables)
    loss = tf.reshape(tf.cast(descent.means.loss, tf.float32), [])
    outcomes = _share_outcomes(loss, gradients, first_variable, rule)
    checks: List[tf.Operation] = []

    def apply(gradients: List[Gradient], finite: tf.Tensor) -> tf.Operation:
        guards = [] if scaler else [_require_finite(outcomes.losses, finite, step_count, rule)]
        checks.extend(guards)
        with tf.control_dependencies(guards):
            updated = descent.apply(list(zip(gradients, variables)), finite)
        return tf.group(updated, descent.means.resets) if descent.means.resets else updated

    update = Update(
        gradients,
        variables,
        outcomes.are_finite,
        apply,
        slots=descent.slots,
        global_step=descent.global_step,
        follows_global_step=descent.global_step is not None or rule.exchanges_gradients,
        riders=(outcomes.message,) if rule.exchanges_gradients else (),
        loss=loss,
    )
    step = rule.step(update)
    as_train_op(step.op)

    # A rider leaves only with the payloads.
    with tf.control_dependencies([step.applied, *checks]):
        mean_loss = tf.reduce_mean(outcomes.losses if step.loss is None else step.loss)
    if scaler is not None:
        step = step._replace(op=_require_progress(step.op, scaler, step_count))
        mean_loss = tf.where(tf.is_finite(mean_loss), mean_loss, 0.0)
    rows = [each for each in gradients if is_sparse(each) and rule.exchanges_gradients]
    row_bytes = bytes_of(*rows)
    return Minimization(step, rule, grace, descent, mean_loss, outcomes.has_notice, row_bytes)


def _warn_of_unused_patterns(grace: Communicator) -> None:
    sparsifier = getattr(grace.compressor, "sparsifier", grace.compressor)
    names = [variable.name for variable in tf.trainable_variables()]
    for pattern in getattr(sparsifier, "ratio_by_name", ()):
        if not any(re.search(pattern, name) for name in names):
            warn(
                f"ratio_by_name has {pattern!r}, which is in no weight's name. They are like "
                f"{', '.join(names[:3])}.",
                stacklevel=4,
            )


def _require_progress(op: tf.Operation, scaler: LossScaler, step: tf.Variable) -> tf.Operation:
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
    message: tf.Tensor


def _share_outcomes(
    loss: tf.Tensor, gradients: List[Gradient], first_variable: str, rule: Rule
) -> _Outcomes:
    finite = True if rule.exchanges_gradients else all_finite(map(values_of, gradients))
    rows = tf.stack([loss, tf.cast(finite, tf.float32), stop_vote.own_notice()])
    if not _is_apart(rule):
        key = rank_state().tensor_names.claim(object(), f"losses of {first_variable}")
        # Gathered, not summed: Horovod could fuse a sum with the gradients', and reorder theirs.
        rows = Group().by_messages().allgather(rows, collective_name(key))
    losses, are_finite, notices = tf.unstack(tf.reshape(rows, [-1, 3]), 3, axis=1)
    has_notice = tf.constant(False) if rule.skips_alone else tf.reduce_any(notices > 0)
    return _Outcomes(losses, tf.reduce_all(are_finite > 0), has_notice, rows)


def _is_apart(rule: Rule) -> bool:
    """Whether a rank takes a step without hearing how the others' went."""
    return rule.is_asynchronous or rule.skips_alone


def _require_finite(
    losses: tf.Tensor, gradients_finite: tf.Tensor, step: tf.Tensor, rule: Rule
) -> tf.Operation:
    remedy = "Lower the learning rate, or use loss scaling, which skips such steps."
    rank = tf.argmin(tf.cast(tf.is_finite(losses), tf.int32))
    finite_losses = _require(
        tf.is_finite(losses[rank]),
        f"the loss of rank {{}} is {{}} at step {{}}. {remedy}",
        rank + (Group().rank if _is_apart(rule) else 0),
        losses[rank],
        step,
    )
    with tf.control_dependencies([finite_losses]):
        return _require(gradients_finite, f"a gradient is Inf or NaN at step {{}}. {remedy}", step)


def _require(condition: tf.Tensor, template: str, *values: tf.Tensor) -> tf.Operation:
    with tf.device(HOST):
        message = tf.strings.format(_DIVERGED + template, values)
        return tf.raw_ops.Assert(condition=condition, data=[message], summarize=1)
