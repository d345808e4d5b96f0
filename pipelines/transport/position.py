"""Where a graph's pipelines stand in their data, and when they may look that up."""

import threading
from typing import List

import tensorflow.compat.v1 as tf

from gradwire.graphs import HOST

UNKNOWN = -1


class DataPositions:
    """One for each graph (`per_graph`).

    Queue runners start before hooks restore or broadcast anything. So a hook holds them back until
    it has done that.
    """

    def __init__(self) -> None:
        self.variables: List[tf.Variable] = []
        self.holds: List[threading.Event] = []

    def add(self) -> tf.Variable:
        """It is in no collection, so a checkpoint from before the pipeline still restores."""
        with tf.name_scope(None), tf.device(HOST), tf.control_dependencies(None):
            variable = tf.Variable(
                UNKNOWN,
                trainable=False,
                collections=[],
                name="gradwire_data_position",
                dtype=tf.int64,
                use_resource=True,
            )
        self.variables.append(variable)
        return variable

    def hold(self) -> threading.Event:
        """The pipelines wait until it is set."""
        self.holds.append(threading.Event())
        return self.holds[-1]
