"""Horovod's Keras callbacks. The broadcast and the mean model are gradwire's own."""

from typing import Dict, Iterable, Optional

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.keras.values import allreduce, broadcast_variables

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MeanModelCallback",
    "MetricAverageCallback",
]

BestModelCheckpoint = compat.stock_horovod().callbacks.BestModelCheckpoint
LearningRateScheduleCallback = compat.stock_horovod().callbacks.LearningRateScheduleCallback
LearningRateWarmupCallback = compat.stock_horovod().callbacks.LearningRateWarmupCallback
MetricAverageCallback = compat.stock_horovod().callbacks.MetricAverageCallback


class BroadcastGlobalVariablesCallback(tf.keras.callbacks.Callback):
    """Copies the root rank's weights before the first batch, and all of its variables after it.

    Only then are the optimizer's slots sure to exist. But a first gradient taken at other weights
    than the root's would linger in the residuals.
    """

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Optional[Iterable[tf.Variable]] = None,
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._local_ids = set(map(id, local_variables or ()))

    def register_local_var(self, var: tf.Variable) -> None:
        """Leaves this variable as each rank has it."""
        self._local_ids.add(id(var))

    def on_train_begin(self, logs: Optional[Dict[str, float]] = None) -> None:
        if not self.broadcast_done and self.model.built:
            self._broadcast(self.model.weights)

    def on_batch_end(self, batch: int, logs: Optional[Dict[str, float]] = None) -> None:
        if self.broadcast_done:
            return
        if tf.executing_eagerly():
            self._broadcast([*self.model.weights, *self.model.optimizer.weights])
        else:
            self._broadcast(tf.global_variables())
        self.broadcast_done = True

    def _broadcast(self, variables: Iterable[tf.Variable]) -> None:
        shared = [variable for variable in variables if id(variable) not in self._local_ids]
        with tf.device(self.device):
            broadcast_variables(shared, self.root_rank)


class MeanModelCallback(tf.keras.callbacks.Callback):
    """Under `exchange="updates"`, gives every rank the ranks' mean model after each epoch.

    Validation, later callbacks and `model.save` then see it. It costs one dense allreduce.
    """

    def __init__(self) -> None:
        super().__init__()
        self._may_differ = False

    def on_train_batch_end(self, batch: int, logs: Optional[Dict[str, float]] = None) -> None:
        self._may_differ = True
        # Not in `on_test_begin`, since rank 0 may be the only one that validates.
        size, samples = self.params.get("batch_size"), self.params.get("samples")
        steps = self.params.get("steps") or (size and samples and -(-samples // size))
        if batch + 1 == steps:
            self.on_epoch_end(0)

    def on_epoch_end(self, epoch: int, logs: Optional[Dict[str, float]] = None) -> None:
        if self._may_differ:
            weights = self.model.get_weights()
            self.model.set_weights(
                [allreduce(each) if each.dtype.kind == "f" else each for each in weights]
            )
        self._may_differ = False
