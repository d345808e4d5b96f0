"""The saved count of training batches, which keys a model's random numbers."""

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.graphs import per_graph
from gradwire.models.randomness import RandomKey
from gradwire.training.minimization import Minimizations


class BatchCount:
    """Unlike the global step it also counts skipped steps, so a retry draws other numbers."""

    def __init__(self, seed: int) -> None:
        with tf.name_scope(None):
            self._count = tf.Variable(
                0, trainable=False, name="gradwire_batch_count", dtype=tf.int64, use_resource=True
            )
        self.key = RandomKey(f"{seed}/{Group().rank}", self._count.read_value())
        self.shared_key = self.key._replace(stream=f"{seed}/all")
        """For the numbers that all ranks must draw alike."""
        per_graph(Minimizations).after_each_batch.append(self.advance_after)

    def advance_after(self, train_op: tf.Operation) -> tf.Operation:
        """The op to run in place of `train_op`."""
        with tf.control_dependencies([train_op, self.key.counter]):
            return tf.group(self._count.assign_add(1, read_value=False))
