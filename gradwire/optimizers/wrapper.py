"""The base of optimizers that leave the update itself to another one."""

from typing import Any, List, Optional, Tuple

import tensorflow.compat.v1 as tf

GradsAndVars = List[Tuple[Any, tf.Variable]]


class OptimizerWrapper(tf.train.Optimizer):
    def __init__(self, optimizer: tf.train.Optimizer, name: str, use_locking: bool = False) -> None:
        if not isinstance(optimizer, tf.train.Optimizer):
            raise TypeError(f"Expected a tf.train.Optimizer to wrap, got {optimizer!r}.")
        super().__init__(use_locking, name)
        self._optimizer = optimizer

    def get_slot(self, var: tf.Variable, name: str) -> Optional[tf.Variable]:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> List[str]:
        return list(self._optimizer.get_slot_names())

    def variables(self) -> List[tf.Variable]:
        return list(self._optimizer.variables())


def as_train_op(op: tf.Operation) -> tf.Operation:
    """Lists `op` in `TRAIN_OP`, as TensorFlow's optimizers do with theirs."""
    tf.add_to_collection(tf.GraphKeys.TRAIN_OP, op)
    return op
