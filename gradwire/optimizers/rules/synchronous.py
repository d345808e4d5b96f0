"""The rules under which all ranks take each step together."""

from typing import List, Optional

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.collectives.group import Group
from gradwire.compression.communicators import Communicator
from gradwire.compression.engine import traffic
from gradwire.compression.engine.branches import either
from gradwire.compression.engine.traffic import ExchangeResult
from gradwire.graphs import recording_ops
from gradwire.optimizers.rules import rule
from gradwire.optimizers.rules.models import average_models, for_changes
from gradwire.optimizers.rules.overflow import nan_unless
from gradwire.optimizers.rules.rule import Counter, Rule, Step, Update
from gradwire.optimizers.rules.starting import copy_from
from gradwire.rank_state import rank_state
from gradwire.sparse import Gradient, all_finite, is_sparse, merged, values_of


class SynchronousSGD(Rule):
    """w <- Opt(w, mean g)."""

    exchanges_gradients = True

    def __init__(self, grace: Optional[Communicator] = None) -> None:
        self._grace = grace

    def step(self, update: Update) -> Step:
        is_a_copy = self._grace is not None and self._grace.changes_nothing(Group())
        # A gradient may share its memory with a reference variable, and then needs that copy.
        if is_a_copy and not rule.has_reference_variables(update):
            given, size = rule.gradients_of(update), traffic.bytes_of(*update.gradients)
            means = [merged(each) if is_sparse(each) else each for each in given]
            # Sums of finite rows overflow only in 16 bits, and a step may not need the others.
            vetted = [one if one.dtype.size >= 4 else sums for one, sums in zip(given, means)]
            finite = all_finite(map(values_of, vetted))
            counted = traffic.no_traffic()._replace(sent=size, dense=size)
        else:
            means, finite, counted = rule.mean_over_ranks(update, update.gradients, "", self._grace)
        return Step(update.apply(means, finite), finite, counted)


class SynchronousAveraging(Rule):
    """w <- Opt((1 - alpha) w + alpha mean w, g) in steps 0, `every`, ...; else w <- Opt(w, g)."""

    def __init__(self, alpha: float, every: int = 1, grace: Optional[Communicator] = None) -> None:
        self._alpha = arguments.ratio("alpha", alpha)
        self.every = arguments.count("every", every)
        self._grace = for_changes(grace)

    def step(self, update: Update) -> Step:
        update, counter = rule.with_settled_gradients(update), Counter()
        averaged = self._average(update, counter.is_multiple_of(self.every))
        finite = update.finite & averaged.finite
        applied = apply_after_averaging(update, update.gradients, finite)
        counted = rule.total_traffic(update, averaged.traffic)
        return Step(counter.advance(finite, applied), finite, counted)

    def _average(self, update: Update, is_due: tf.Tensor) -> ExchangeResult:
        rank_state().may_differ = True
        return average_models(update, is_due, self._alpha, self._grace)


class AveragingThenSGD(SynchronousAveraging):
    """Synchronous averaging before `change_step`, and synchronous SGD from it on.

    The step before ends by giving all ranks the weights and slots of rank 0, so that the first mean
    gradient is taken at one point.
    """

    def __init__(
        self, change_step: int, alpha: float, every: int = 1, grace: Optional[Communicator] = None
    ) -> None:
        super().__init__(alpha, every, grace)
        self._change_step = arguments.whole("change_step", change_step, 0)

    def step(self, update: Update) -> Step:
        update, counter = rule.with_settled_gradients(update), Counter()
        step = counter.value if update.global_step is None else update.global_step.read_value()
        steps_left = self._change_step - tf.cast(step, tf.int64)
        averaged = self._average(update, counter.is_multiple_of(self.every) & (steps_left > 0))
        exchanged = either(
            steps_left > 0,
            rule.gradients_of(update),
            lambda own: rule.done([tf.identity(values_of(own[0]))])._replace(results=own),
            lambda own: rule.mean_over_ranks(update, own, "", self._grace),
        )
        finite = update.finite & averaged.finite & exchanged.finite
        applied = apply_after_averaging(update, exchanged.results, finite)
        joined = _join_once(update, finite & (steps_left <= 1), applied)
        counted = rule.total_traffic(update, averaged.traffic, exchanged.traffic, joined.traffic)
        return Step(counter.advance(finite, joined.finite), finite, counted)


def apply_after_averaging(
    update: Update, gradients: List[Gradient], finite: tf.Tensor
) -> tf.Operation:
    """`finite` is known once the weights have been averaged."""
    with tf.control_dependencies([finite]):
        return update.apply(nan_unless(finite, gradients), finite)


def _join_once(update: Update, is_due: tf.Tensor, applied: tf.Operation) -> ExchangeResult:
    group, has_joined = Group(), rule.own_variable("gradwire_has_joined", tf.int64)
    variables = list({each.name: each for each in [*update.variables, *update.slots()]}.values())

    def join(values: List[tf.Tensor]) -> ExchangeResult:
        with recording_ops() as ops:
            copied = copy_from(0, variables, values)
        with tf.control_dependencies([copied]):
            marked = tf.group(has_joined.assign(1))
        return rule.done([marked])._replace(traffic=traffic.measure([], [], ops, group.size))

    is_first = is_due & tf.equal(has_joined.read_value(), 0)
    return rule.only_if(is_first, rule.read(variables, [applied]), join)
