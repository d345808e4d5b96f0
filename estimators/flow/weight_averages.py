"""Moving averages of the weights, which a model uses in their place once it is trained."""

from typing import Dict, Sequence

import tensorflow.compat.v1 as tf

from gradwire.checkpoints.weights import AVERAGE_SUFFIX


class WeightAverages:
    """An average is made when it is first asked for, and starts at its weight's first value."""

    def __init__(self) -> None:
        self._averages: Dict[str, tf.Variable] = {}

    def average(self, weight: tf.Variable) -> tf.Variable:
        name = weight.op.name + AVERAGE_SUFFIX
        if name not in self._averages:
            with tf.init_scope(), tf.name_scope(None):
                self._averages[name] = tf.Variable(weight.initial_value, trainable=False, name=name)
        return self._averages[name]

    def update_after(
        self,
        train_op: tf.Operation,
        weights: Sequence[tf.Variable],
        decay: float,
        applied: tf.Tensor,
    ) -> tf.Operation:
        """The op to run in place of `train_op`. It changes no average unless `applied` holds."""
        averages = [self.average(weight) for weight in weights]
        with tf.name_scope("update_averages"), tf.control_dependencies([train_op]):
            step = tf.cast(tf.train.get_global_step().read_value(), tf.float32)
            # A short job would otherwise end on averages that are mostly its first weights.
            share = 1 - tf.minimum(float(decay), step / (step + 9))
            share *= tf.cast(applied, tf.float32)
            updates = [
                average.assign_sub(share * (average - weight.read_value()), read_value=False)
                for weight, average in zip(weights, averages)
            ]
            return tf.group(updates)
