"""The optimizer that `DistributedOptimizer` returns when it is given `grace=`."""

import inspect
from typing import Dict, Iterable, Optional, Sequence, Set, Tuple

import horovod.tensorflow as horovod
import tensorflow.compat.v1 as tf

from gradwire.compat import GradsAndVars, Loss
from gradwire.compression.engine.traffic import ExchangeResult, Traffic
from gradwire.compression.engine.transaction import ExchangeOptions, Item
from gradwire.compression.memory import NoneMemory
from gradwire.errors import UsageError
from gradwire.graphs import home_graph, upstream
from gradwire.optimizers import scalers
from gradwire.optimizers.bypass import warn_if_bypassed
from gradwire.optimizers.gradients import Reduction
from gradwire.optimizers.wrapper import OptimizerWrapper, as_train_op
from gradwire.rank_state import note_local
from gradwire.sparse import Gradient


class _GraphExchanges:
    """Those that one optimizer has built in one graph."""

    def __init__(self) -> None:
        self.variable_names: Set[str] = set()
        self.latest: Optional[ExchangeResult] = None
        self.is_due: Dict[tf.Operation, tf.Tensor] = {}


class CompressingOptimizer(OptimizerWrapper):
    """Exchanges compressed gradients in `compute_gradients`."""

    def __init__(
        self,
        optimizer: tf.train.Optimizer,
        reduction: Reduction,
        name: Optional[str] = None,
        use_locking: bool = False,
    ) -> None:
        super().__init__(optimizer, name or f"Distributed{type(optimizer).__name__}", use_locking)
        self._reduction = reduction
        self._local_variables: Set[str] = set()
        self._by_graph: Dict[Optional[tf.Graph], _GraphExchanges] = {}

    @property
    def process_set(self) -> horovod.ProcessSet:
        return self._reduction.process_set or horovod.global_process_set

    @property
    def traffic(self) -> Traffic:
        """The bytes of the latest `compute_gradients`, to fetch along with a step."""
        return self._latest().traffic

    @property
    def finite(self) -> tf.Tensor:
        """Whether the gradients of the latest `compute_gradients` are finite on all ranks."""
        return self._latest().finite

    def register_local_var(self, var: tf.Variable) -> None:
        """Keeps this variable's gradient on its rank."""
        self._local_variables.add(var.name)
        note_local(var)

    def compute_gradients(self, loss: Loss, *args: object, **kwargs: object) -> GradsAndVars:
        pairs = list(self._optimizer.compute_gradients(loss, *args, **kwargs))
        owner = object()  # Each call has state of its own, as it has a loss of its own.
        items: Dict[str, Item] = {}
        for gradient, variable in pairs:
            if gradient is not None and variable.name not in items:
                items[variable.name] = self._reduction.item(
                    owner, gradient, variable.name, variable
                )
        if not items:
            return pairs

        options = self._options(loss, args, kwargs)
        built = self._built()
        local = {item.key for item in items.values() if item.name in self._local_variables}
        exchanged, is_due = self._reduction.run(list(items.values()), options, local)
        if is_due is not None:
            built.is_due[exchanged.finite.op] = is_due
        built.latest = exchanged
        built.variable_names.update(items)
        results = dict(zip(items, exchanged.results))
        return [(results.get(variable.name), variable) for _, variable in pairs]

    def apply_gradients(
        self,
        grads_and_vars: Iterable[Tuple[Optional[Gradient], tf.Variable]],
        global_step: Optional[tf.Variable] = None,
        name: Optional[str] = None,
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        built = self._built()
        shared = [pair for pair in pairs if pair[1].name not in self._local_variables]
        warn_if_bypassed(shared, built.variable_names)
        if self._reduction.passes == 1:
            return self._optimizer.apply_gradients(pairs, global_step, name)

        sources = upstream(gradient.op for gradient, _ in pairs if gradient is not None)
        is_due = [flag for op, flag in built.is_due.items() if op in sources]
        if not is_due:
            raise UsageError(
                "With backward_passes_per_step, apply_gradients needs gradients that are computed "
                "from those of this optimizer's compute_gradients."
            )

        def count_pass() -> tf.Operation:
            # As in Horovod, the global step counts passes.
            return tf.no_op() if global_step is None else tf.group(global_step.assign_add(1))

        apply = self._apply_later(pairs, global_step)
        return as_train_op(tf.group(tf.cond(tf.reduce_any(is_due), apply, count_pass), name=name))

    def _options(
        self, loss: Loss, args: Sequence[object], kwargs: Dict[str, object]
    ) -> ExchangeOptions:
        scale = self._reduction.loss_scale
        if scale is None:
            scale = scalers.enclosing_scale(self)
        if scale is None and (
            self._reduction.passes > 1 or not isinstance(self._reduction.grace.memory, NoneMemory)
        ):
            call = inspect.signature(super().compute_gradients).bind_partial(loss, *args)
            grad_loss = {**call.arguments, **kwargs}.get("grad_loss")
            scalers.warn_if_loss_is_scaled(loss, grad_loss)
        return self._reduction.options(scale)

    def _built(self) -> _GraphExchanges:
        return self._by_graph.setdefault(home_graph(), _GraphExchanges())

    def _latest(self) -> ExchangeResult:
        latest = self._built().latest
        if latest is None:
            raise UsageError("Call compute_gradients or minimize in this graph first.")
        return latest
