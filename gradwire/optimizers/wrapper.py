"""The base of optimizers that leave the update itself to another one."""

from typing import Callable, List, Optional

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.compat import GradsAndVars


class OptimizerWrapper(tf.train.Optimizer):
    def __init__(self, optimizer: tf.train.Optimizer, name: str, use_locking: bool = False) -> None:
        if not isinstance(optimizer, tf.train.Optimizer):
            raise TypeError(f"Expected a tf.train.Optimizer to wrap, got {optimizer!r}.")
        super().__init__(use_locking, name)
        self._optimizer = optimizer

    def _apply_later(
        self, pairs: GradsAndVars, global_step: Optional[tf.Variable]
    ) -> Callable[[], tf.Operation]:
        """The wrapped update, as a branch for `tf.cond`.

        It is built in the present scope and not the branch's, so that variables such as Adam's
        `beta1_power` have the names that they have in a checkpoint written without this wrapper.
        """
        scope = tf.get_default_graph().get_name_scope()

        def apply() -> tf.Operation:
            with tf.name_scope(f"{scope}/" if scope else None):
                return tf.group(self._optimizer.apply_gradients(pairs, global_step))

        return apply

    def get_slot(self, var: tf.Variable, name: str) -> Optional[tf.Variable]:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> List[str]:
        return list(self._optimizer.get_slot_names())

    def variables(self) -> List[tf.Variable]:
        return list(self._optimizer.variables())


def tracked(variable: tf.Variable) -> tf.Variable:
    """Keras initialises only the variables that it knows of."""
    compat.track_in_keras(variable)
    return variable


def as_train_op(op: tf.Operation) -> tf.Operation:
    """Lists `op` in `TRAIN_OP`, as TensorFlow's optimizers do with theirs."""
    tf.add_to_collection(tf.GraphKeys.TRAIN_OP, op)
    return op
