"""Loss scaling, which keeps small gradients from vanishing in float16."""

from typing import Dict, Iterable, NamedTuple, Optional, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compat import GradsAndVars, Loss
from gradwire.graphs import home_graph
from gradwire.optimizers.wrapper import OptimizerWrapper, as_train_op, tracked
from gradwire.sparse import Gradient, all_finite, values_of, widened, with_values

_LARGEST_SCALE = 2.0**64


class _ScaleVariables(NamedTuple):
    scale: tf.Tensor
    scale_variable: Optional[tf.Variable]
    finite_in_a_row: tf.Variable
    skipped: tf.Variable
    skipped_in_a_row: tf.Variable


class LossScaler:
    """A loss scale, and the counts of the steps that have overflowed at it."""

    def __init__(
        self, loss_scale: Union[str, float], initial_scale: float, growth_interval: int = 1000
    ) -> None:
        self._is_dynamic = loss_scale == "dynamic"
        self._initial_scale = arguments.number(
            "initial_scale" if self._is_dynamic else "loss_scale",
            initial_scale if self._is_dynamic else loss_scale,
            "a number from 2^-64 to 2^64" + ("" if self._is_dynamic else ", or 'dynamic'"),
            lambda scale: 1 / _LARGEST_SCALE <= scale <= _LARGEST_SCALE,
        )
        self._growth_interval = arguments.count("growth_interval", growth_interval)
        self._by_graph: Dict[Optional[tf.Graph], _ScaleVariables] = {}

    @property
    def loss_scale(self) -> tf.Tensor:
        """The scale. Fetched along with a step, it is the one that the step used."""
        return self._state().scale

    @property
    def skipped_steps(self) -> tf.Variable:
        """How many steps have been skipped in all."""
        return self._state().skipped

    @property
    def skipped_in_a_row(self) -> tf.Variable:
        """How many have been skipped since the last one that was applied."""
        return self._state().skipped_in_a_row

    def record_step(self, finite: tf.Tensor) -> tf.Operation:
        """Counts a step, and moves a dynamic scale."""
        state = self._state()
        went, skipped = tf.cast(finite, tf.int64), tf.cast(~finite, tf.int64)
        streak = (state.finite_in_a_row + 1) * went
        grows = streak >= self._growth_interval
        updates = [
            state.finite_in_a_row.assign(streak * tf.cast(~grows, tf.int64)),
            state.skipped.assign_add(skipped),
            state.skipped_in_a_row.assign((state.skipped_in_a_row + 1) * skipped),
        ]
        if state.scale_variable is not None:
            kept = tf.where(grows, tf.minimum(2 * state.scale, _LARGEST_SCALE), state.scale)
            halved = tf.maximum(state.scale / 2, min(1.0, self._initial_scale))
            updates.append(state.scale_variable.assign(tf.where(finite, kept, halved)))
        return tf.group(updates)

    def _state(self) -> _ScaleVariables:
        graph = home_graph()
        if graph not in self._by_graph:
            # At the root, so that a checkpoint's names do not depend on the caller's scope.
            with tf.init_scope(), tf.name_scope(None), tf.name_scope("gradwire_loss_scale"):
                variable = _variable("scale", self._initial_scale) if self._is_dynamic else None
                self._by_graph[graph] = _ScaleVariables(
                    tf.constant(self._initial_scale) if variable is None else variable.read_value(),
                    variable,
                    *(_variable(name, 0) for name in _ScaleVariables._fields[2:]),
                )
        return self._by_graph[graph]


class LossScaleOptimizer(OptimizerWrapper, LossScaler):
    """Multiplies the loss by a scale, divides the gradients by it, and skips a step that overflows.

    A skipped step changes no variable of the model or the optimizer, and not the global step.
    Inside or outside `DistributedOptimizer`, all ranks skip together and share one scale.

    Args:
        optimizer: the `tf.train.Optimizer` to wrap.
        loss_scale: a fixed number, or "dynamic". A dynamic scale halves at each overflow, down to
            1, and doubles after `growth_interval` steps without one.
        initial_scale: where a dynamic scale starts.
    """

    def __init__(
        self,
        optimizer: tf.train.Optimizer,
        loss_scale: Union[str, float] = "dynamic",
        initial_scale: float = 2.0**15,
        growth_interval: int = 1000,
    ) -> None:
        OptimizerWrapper.__init__(self, optimizer, "LossScale")
        LossScaler.__init__(self, loss_scale, initial_scale, growth_interval)

    def compute_gradients(self, loss: Loss, *args: object, **kwargs: object) -> GradsAndVars:
        scale = self.loss_scale

        def scaled(value: tf.Tensor) -> tf.Tensor:
            return widened(value) * tf.cast(scale, widened(value).dtype)

        scaled_loss = (lambda: scaled(loss())) if callable(loss) else scaled(loss)
        pairs = self._optimizer.compute_gradients(scaled_loss, *args, **kwargs)
        return [(unscaled(gradient, scale), variable) for gradient, variable in pairs]

    def apply_gradients(
        self,
        grads_and_vars: Iterable[Tuple[Optional[Gradient], tf.Variable]],
        global_step: Optional[tf.Variable] = None,
        name: Optional[str] = None,
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        apply = self._apply_later(pairs, global_step)
        with tf.name_scope(name, self.get_name()):
            finite = all_finite(
                values_of(gradient) for gradient, _ in pairs if gradient is not None
            )
            applied = tf.cond(finite, apply, tf.no_op)
            return as_train_op(tf.group(applied, self.record_step(finite)))


def _variable(name: str, value: Union[int, float]) -> tf.Variable:
    dtype = tf.float32 if isinstance(value, float) else tf.int64
    return tracked(tf.Variable(value, trainable=False, name=name, dtype=dtype, use_resource=True))


def unscaled(gradient: Optional[Gradient], scale: tf.Tensor) -> Optional[Gradient]:
    if gradient is None:
        return None
    wide = widened(values_of(gradient))
    return with_values(gradient, tf.cast(wide * tf.cast(1 / scale, wide.dtype), gradient.dtype))
