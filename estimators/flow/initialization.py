"""Sets a flow's first weights from one batch: on rank 0 alone, and once in the life of a job."""

import contextlib
from typing import List

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value, broadcast_arrays
from gradwire.errors import DataError
from gradwire.estimators.flow.likelihood import FlowModel
from gradwire.estimators.flow.weight_averages import WeightAverages
from gradwire.graphs import load_all, run_bare
from gradwire.models.flow.base import VarConfig
from gradwire.models.randomness import RandomKey

_FEWEST_IMAGES = 2


class Initialization(tf.train.SessionRunHook):
    """As a hook it takes its images from the first training batches, which are not trained on.

    Whether it has run is saved with the weights, since the step cannot tell: a checkpoint of step 0
    may be from before it or from after.
    """

    def __init__(
        self, model: FlowModel, averages: WeightAverages, batch: tf.Tensor, size: int, seed: int
    ) -> None:
        self.size, self._batch, self._group = size, batch, Group()
        self._averages = {weight: averages.average(weight) for weight in tf.trainable_variables()}
        with tf.name_scope(None):
            self._is_done = tf.Variable(0, trainable=False, name="flow_is_initialized")
        with tf.name_scope("initialization"):
            self._images = tf.placeholder(tf.float32, [None, *batch.shape.as_list()[1:]])
            key = RandomKey(f"{seed}/initialization", tf.constant(0, tf.int64))
            self._standardize = model.bound(self._images, VarConfig(init=True), key).log_likelihood

    def run(self, session: tf.Session, images: List[np.ndarray]) -> None:
        """Every rank calls it. Only rank 0's `images` are used."""
        if self._group.rank == 0:
            if len(images) < _FEWEST_IMAGES:
                raise DataError(
                    f"A flow's first weights need at least {_FEWEST_IMAGES} training images, but "
                    f"{len(images)} could be read."
                )
            run_bare(session, self._standardize, {self._images: np.stack(images[: self.size])})
        weights = sorted(self._averages, key=lambda weight: weight.name)
        values = broadcast_arrays(self._group, run_bare(session, weights))
        averages = [self._averages[weight] for weight in weights]
        load_all(session, [*zip(weights, values), *zip(averages, values), (self._is_done, 1)])

    def mark_done(self, session: tf.Session) -> None:
        load_all(session, [(self._is_done, 1)])

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        if allgather_value(self._group, session.run(self._is_done))[0]:
            return
        images: List[np.ndarray] = []
        # All ranks draw, so that they stay at one place in the data. A rank's batches may be empty.
        with contextlib.suppress(tf.errors.OutOfRangeError):
            for _ in range(self.size):
                images.extend(session.run(self._batch))
                if len(images) >= self.size:
                    break
        self.run(session, images)
