"""The Keras optimizer that `DistributedOptimizer` returns when it is given `grace=`."""

from typing import Any, Dict, Iterable, List, Optional, Sequence, Set, Tuple

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.compat import GradsAndVars, Optimizer
from gradwire.compression.engine.eager import is_active, not_converted
from gradwire.errors import UsageError
from gradwire.optimizers.bypass import find_bypassed
from gradwire.optimizers.gradients import Reduction, reduce_gradients
from gradwire.optimizers.scalers import enclosing_scale, scalers_calling
from gradwire.rank_state import note_local
from gradwire.sparse import Gradient


def is_keras_optimizer(optimizer: object) -> bool:
    return isinstance(optimizer, (tf.keras.optimizers.Optimizer, compat.OldKerasOptimizer))


def distribute(optimizer: Optimizer, reduction: Reduction) -> Optimizer:
    """A new optimizer with the same configuration, and none of the old one's state."""
    if isinstance(optimizer, compat.KerasLossScaleOptimizer):
        # It has no configuration to be rebuilt from, and it must see the exchanged gradients.
        inner = distribute(compat.wrapped_optimizer(optimizer), reduction)
        return compat.KerasLossScaleOptimizer(inner, optimizer.loss_scale)
    if isinstance(optimizer, _Distributed):
        raise UsageError("This optimizer is already distributed; wrap it only once.")
    if reduction.passes > 1 and isinstance(optimizer, compat.OldKerasOptimizer):
        raise UsageError("backward_passes_per_step needs an optimizer of tf.keras.optimizers.")
    base: Any = type(optimizer)
    # A saved model records the name of the class, so under the same one it loads in plain Keras.
    # The settings are the class's, since Keras copies an optimizer by its class and configuration.
    settings = {"_reduction": reduction._replace(follows_global_step=False)}
    subclass = type(base)(base.__name__, (_Distributed, base), settings)
    return subclass.from_config(optimizer.get_config())


class _Exchanger:
    """One optimizer's part in the exchange."""

    def __init__(self, reduction: Reduction) -> None:
        self.reduction = reduction
        self.local_ids: Set[int] = set()
        self.has_exchanged = False
        """Whether the gradients that are applied next have been through `reduce`."""
        self.is_due: Optional[tf.Tensor] = None

    def __deepcopy__(self, memo: Dict[int, object]) -> "_Exchanger":
        """The copy of an optimizer has exchanged nothing yet."""
        copy = _Exchanger(self.reduction)
        copy.local_ids = {id(memo[each]) if each in memo else each for each in self.local_ids}
        return copy

    def reduce(
        self, gradients: Sequence[Optional[Gradient]], variables: Sequence[tf.Variable]
    ) -> List[Optional[Gradient]]:
        reduction = self.reduction
        if reduction.loss_scale is None:
            reduction = reduction._replace(loss_scale=enclosing_scale(self))
        reduced, self.is_due = reduce_gradients(reduction, gradients, variables, self.local_ids)
        self.has_exchanged = True
        return reduced


class _Distributed(compat.KerasGradients):
    """Goes before the optimizer's own class."""

    _reduction: Reduction

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._exchanger = _Exchanger(self._reduction)

    def register_local_var(self, var: tf.Variable) -> None:
        """Keeps this variable's gradient on its rank."""
        self._exchanger.local_ids.add(id(var))
        note_local(var)

    @not_converted
    def get_gradients(
        self, loss: tf.Tensor, params: Sequence[tf.Variable]
    ) -> List[Optional[Gradient]]:
        gradients = self._plain().get_gradients(loss, params)
        with compat.keras_graph().as_default():
            return self._exchanger.reduce(gradients, tf.nest.flatten(params))

    @not_converted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[Tuple[Optional[Gradient], tf.Variable]],
        *args: object,
        **kwargs: object,
    ) -> Optional[tf.Operation]:
        pairs, exchanger = list(grads_and_vars), self._exchanger
        # In a plain graph, an earlier exchange may have been that of other gradients.
        names = [variable.name for _, variable in pairs]
        if not exchanger.has_exchanged or (not is_active() and find_bypassed(pairs, names)):
            # In eager mode `fit` takes gradients from a tape of its own, and only shows them here.
            if scalers_calling(self):
                raise UsageError(
                    "Keras's LossScaleOptimizer has judged these gradients before their exchange, "
                    "so one rank could skip a step alone. Use its minimize or get_gradients, or "
                    "compile the model with experimental_run_tf_function=False."
                )
            had_exchanged, pairs = exchanger.has_exchanged, self._after_gradients(pairs)
            exchanger.has_exchanged = had_exchanged
        elif compat.executing_eagerly_outside_functions():
            exchanger.has_exchanged = False

        def apply() -> Optional[tf.Operation]:
            return self._plain().apply_gradients(pairs, *args, **kwargs)

        if exchanger.is_due is None:
            return apply()
        if tf.executing_eagerly():
            return apply() if exchanger.is_due else None
        return tf.cond(exchanger.is_due, lambda: tf.group(apply()), tf.no_op)

    def _after_gradients(self, pairs: GradsAndVars) -> GradsAndVars:
        variables = [variable for _, variable in pairs]
        return list(zip(self._exchanger.reduce([pair[0] for pair in pairs], variables), variables))
