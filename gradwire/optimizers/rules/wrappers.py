"""Puts a rule around a `tf.train` or a Keras optimizer."""

from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.compat import GradsAndVars, Optimizer
from gradwire.compression.engine.traffic import Traffic
from gradwire.errors import UsageError
from gradwire.graphs import home_graph
from gradwire.optimizers import scalers
from gradwire.optimizers.rules import overflow
from gradwire.optimizers.rules.rule import Rule, Step, Update
from gradwire.optimizers.rules.starting import broadcast_and_start
from gradwire.optimizers.wrapper import OptimizerWrapper, as_train_op
from gradwire.sparse import Gradient


def wrap(optimizer: Optimizer, rule: Rule, name: Optional[str], use_locking: bool) -> Optimizer:
    if not isinstance(optimizer, (tf.train.Optimizer, tf.keras.optimizers.Optimizer)):
        raise TypeError(
            f"Expected a tf.train.Optimizer or one of tf.keras.optimizers, got {optimizer!r}."
        )
    if any(isinstance(layer, _Ruled) for layer in _layers_of(optimizer)):
        raise UsageError("This optimizer is already distributed; wrap it only once.")
    base: Any = type(optimizer)
    if isinstance(optimizer, tf.train.Optimizer):
        return RuledOptimizer(optimizer, rule, name or f"KungFu{base.__name__}", use_locking)
    # A saved model records the name of the class, so under the same one it loads in plain Keras.
    subclass = type(base)(base.__name__, (_RuledKeras, base), {"_rule": rule, "_steps": {}})
    wrapped = object.__new__(subclass)
    # One set of attributes for both, so that slots and hyperparameters are the wrapped one's.
    object.__setattr__(wrapped, "__dict__", vars(optimizer))
    return wrapped


def _layers_of(optimizer: Optimizer) -> Iterator[Optimizer]:
    """The optimizer, the one that it wraps, and so on."""
    while optimizer is not None:
        yield optimizer
        optimizer = compat.wrapped_optimizer(optimizer)


def slots_of(optimizer: Optimizer) -> List[tf.Variable]:
    """TensorFlow's loss-scale optimizers do not pass on the question."""
    *_, innermost = _layers_of(optimizer)
    return list(innermost.variables())


class _Ruled:
    _rule: Rule
    _steps: Dict[Optional[tf.Graph], Step]
    """The latest that was built in each graph."""

    @property
    def traffic(self) -> Traffic:
        """The bytes of the latest `apply_gradients`, to fetch along with a step."""
        return self._latest().traffic

    @property
    def monitored(self) -> tf.Variable:
        """The variable in which a monitoring optimizer keeps its latest measurement."""
        measured = self._latest().measured
        if measured is None:
            raise UsageError("Only the MonitorGradient optimizers measure something.")
        return measured

    def register_local_var(self, var: tf.Variable) -> None:
        raise UsageError(
            f"This optimizer exchanges all weights that it trains, so {var.name} cannot stay "
            "local. Train it with a second, plain optimizer."
        )

    def distributed_initializer(self) -> tf.Operation:
        """An op that gives all ranks the variables of rank 0. Build it after `minimize`."""
        return broadcast_and_start(0)

    def _latest(self) -> Step:
        if home_graph() not in self._steps:
            raise UsageError("Call apply_gradients or minimize in this graph first.")
        return self._steps[home_graph()]

    def _after_gradients(self, pairs: Iterable[Tuple[Gradient, tf.Variable]]) -> GradsAndVars:
        pairs = list(pairs)
        if not any(map(scalers.skips, scalers.scalers_calling(self))):
            return pairs
        _refuse_eager_mode()
        return overflow.shown_to_all(self._rule, pairs)

    def _step(
        self,
        grads_and_vars: Iterable[Tuple[Gradient, tf.Variable]],
        apply_later: Callable[[GradsAndVars], Callable[[], tf.Operation]],
        global_step: Optional[tf.Variable],
    ) -> tf.Operation:
        _refuse_eager_mode()
        gradients, variables = with_gradients(grads_and_vars)
        layers, outside = list(_layers_of(self)), scalers.scalers_calling(self)
        is_scaled = any(map(scalers.is_scaler, layers + outside))
        is_judged = any(map(scalers.skips, outside))
        if is_judged:
            overflow.require_shown_to_all(self._rule, gradients)
        finite = tf.constant(True)
        if is_scaled and not is_judged and not self._rule.exchanges_gradients:
            finite = overflow.finite_for(self._rule, gradients, variables)

        def apply(gradients: List[Gradient], finite: tf.Tensor) -> tf.Operation:
            update = apply_later(list(zip(gradients, variables)))
            if is_scaled and not any(map(scalers.skips, layers)):
                return tf.cond(finite, update, tf.no_op)
            return update()

        update = Update(
            gradients,
            variables,
            finite,
            apply,
            slots=lambda: slots_of(self),
            global_step=global_step,
            follows_global_step=global_step is not None,
        )
        result = self._steps[home_graph()] = self._rule.step(update)
        return result.op


class RuledOptimizer(_Ruled, OptimizerWrapper):
    """Leaves the gradients local, and communicates in `apply_gradients`."""

    def __init__(
        self, optimizer: tf.train.Optimizer, rule: Rule, name: str, use_locking: bool
    ) -> None:
        OptimizerWrapper.__init__(self, optimizer, name, use_locking)
        self._rule, self._steps = rule, {}

    def compute_gradients(self, *args: object, **kwargs: object) -> GradsAndVars:
        return self._after_gradients(self._optimizer.compute_gradients(*args, **kwargs))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[Tuple[Gradient, tf.Variable]],
        global_step: Optional[tf.Variable] = None,
        name: Optional[str] = None,
    ) -> tf.Operation:
        op = self._step(
            grads_and_vars, lambda pairs: self._apply_later(pairs, global_step), global_step
        )
        return as_train_op(tf.group(op, name=name))


class _RuledKeras(_Ruled, compat.KerasGradients):
    """Goes before the optimizer's own class."""

    iterations: tf.Variable

    def get_gradients(self, loss: tf.Tensor, params: Sequence[tf.Variable]) -> List[Gradient]:
        gradients = self._plain().get_gradients(loss, params)
        return [pair[0] for pair in self._after_gradients(zip(gradients, tf.nest.flatten(params)))]

    def apply_gradients(
        self, grads_and_vars: GradsAndVars, name: Optional[str] = None
    ) -> tf.Operation:
        def apply_later(pairs: GradsAndVars) -> Callable[[], tf.Operation]:
            return lambda: tf.group(self._plain().apply_gradients(pairs, name))

        with tf.init_scope():
            iterations = self.iterations
        return self._step(grads_and_vars, apply_later, iterations)


def with_gradients(
    pairs: Iterable[Tuple[Gradient, tf.Variable]],
) -> Tuple[List[Gradient], List[tf.Variable]]:
    """The gradients and their variables. One without a gradient is neither applied nor averaged."""
    present = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
    if not present:
        raise ValueError("No gradients provided for any variable.")
    gradients = [tf.convert_to_tensor_or_indexed_slices(gradient) for gradient, _ in present]
    return gradients, [variable for _, variable in present]


def _refuse_eager_mode() -> None:
    if compat.executing_eagerly_outside_functions():
        raise UsageError(
            "KungFu's optimizers and exchange='updates' work in graph mode only. In eager mode, "
            "exchange gradients with DistributedOptimizer or DistributedGradientTape."
        )
