"""Synchronous SGD that also measures how much the ranks' gradients disagree."""

from typing import List, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.collectives.group import Group
from gradwire.compression.engine.traffic import ExchangeResult
from gradwire.errors import warn
from gradwire.graphs import HOST
from gradwire.optimizers.rules import rule
from gradwire.optimizers.rules.rule import Counter, Rule, Step, Update
from gradwire.rank_state import note_local
from gradwire.sparse import Gradient, all_finite, densify


class _Monitor(Rule):
    """Measures in steps 0, `interval`, ..., unless they overflow."""

    exchanges_gradients = True
    _label: str

    def __init__(self, interval: int, verbose: bool) -> None:
        self._interval, self._verbose = arguments.count("monitor_interval", interval), verbose

    def step(self, update: Update) -> Step:
        own, counter = rule.gradients_of(update), Counter()
        means, finite, counted = rule.mean_over_ranks(update, own, "")
        variable = _rank_variable("kungfu_" + self._label.lower().replace(" ", "_"), tf.float32)

        def measure(gradients: List[Gradient]) -> ExchangeResult:
            shapes = [each.shape for each in update.variables] * 2
            tensors = list(map(densify, gradients, shapes))
            value, exchanged = self._measure(update, tensors[: len(own)], tensors[len(own) :])
            value = tf.cast(value, tf.float32)
            ops = [rule.assign_if(tf.is_finite(value), [variable], [value])]
            with tf.device(HOST):
                ops += [tf.print(f"{self._label}:", value)] if self._verbose else []
            return rule.done(ops, exchanged)

        is_due = counter.is_multiple_of(self._interval) & finite
        measured = rule.only_if(is_due, [*own, *means], measure)
        # A gradient may share its memory with a weight, which the update overwrites.
        with tf.control_dependencies([measured.finite]):
            applied = update.apply(means, finite)
        total = rule.total_traffic(update, counted, measured.traffic)
        return Step(counter.advance(finite, applied), finite, total, variable)

    def _measure(
        self, update: Update, own: List[tf.Tensor], means: List[tf.Tensor]
    ) -> Tuple[tf.Tensor, ExchangeResult]:
        """The value, and the exchange that it has taken."""
        raise NotImplementedError


class NoiseScaleMonitor(_Monitor):
    _label = "Gradient Noise Scale"

    def __init__(self, batch_size: int, interval: int, alpha: float, verbose: bool) -> None:
        super().__init__(interval, verbose)
        self._batch_size = batch_size
        if not tf.is_tensor(batch_size):
            self._batch_size = arguments.count("device_batch_size", batch_size)
        self._alpha = arguments.share("alpha", alpha)

    def _measure(
        self, update: Update, own: List[tf.Tensor], means: List[tf.Tensor]
    ) -> Tuple[tf.Tensor, ExchangeResult]:
        ranks = Group().size
        if ranks == 1:
            warn(
                "The noise scale compares one rank's gradient with the mean of several. With one "
                "rank there is nothing to compare, and it stays 0."
            )
        small = self._batch_size
        value = noise_scale(small, small * ranks, own, means, self._alpha)
        return value, rule.done([])


class VarianceMonitor(_Monitor):
    """The sum over variables of the norm of mean(g^2) - mean(g)^2."""

    _label = "Gradient Variance"

    def _measure(
        self, update: Update, own: List[tf.Tensor], means: List[tf.Tensor]
    ) -> Tuple[tf.Tensor, ExchangeResult]:
        # The same as the formula, without the digits that its subtraction would lose.
        squares = [tf.square(tf.cast(mine - mean, tf.float32)) for mine, mean in zip(own, means)]
        exchanged = rule.mean_over_ranks(update, squares, "squares")
        norms = [tf.sqrt(_squared_norm([variance])) for variance in exchanged.results]
        return tf.add_n(norms), exchanged


def noise_scale(
    small: tf.Tensor,
    big: tf.Tensor,
    own: Sequence[tf.Tensor],
    means: Sequence[tf.Tensor],
    alpha: float,
) -> tf.Tensor:
    """S / G of McCandlish et al. (2018), from the gradients of a small and of a big batch.

    S and G are smoothed apart, from their first values. An observation that is not finite, as with
    equal batches, is left out. Until there is one the result is 0.
    """
    small, big = tf.cast(small, tf.float64), tf.cast(big, tf.float64)
    of_small, of_big = _squared_norm(own), _squared_norm(means)
    signal = (big * of_big - small * of_small) / (big - small)
    noise = (of_small - of_big) / (1 / small - 1 / big)
    observed = tf.stack([noise, signal, tf.ones_like(noise)])

    # The last element turns 1 with the first observation.
    variable = _rank_variable("gradwire_noise_and_signal", tf.float64, [3])
    before = variable.read_value()
    kept = alpha * tf.sign(before[2])
    after = tf.where_v2(all_finite([observed]), kept * before + (1 - kept) * observed, before)
    with tf.control_dependencies([variable.assign(after, read_value=False)]):
        return tf.cast(tf.div_no_nan(after[0], after[1]), tf.float32)


def _squared_norm(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(tf.square(tf.cast(each, tf.float64))) for each in tensors])


def _rank_variable(name: str, dtype: tf.DType, shape: Sequence[int] = ()) -> tf.Variable:
    variable = rule.own_variable(name, dtype, shape)
    note_local(variable)
    return variable
