"""A source that shows where each example came from, and pipelines that a launch can repeat."""

import contextlib

import numpy as np
import tensorflow.compat.v1 as tf
from mpi4py import MPI

from gradwire.collectives import roles
from gradwire.errors import DataError
from gradwire.pipelines import ExampleSource, Pipeline


class Echo(ExampleSource):
    """An example's label is its index, and its image holds its seed and its index."""

    def __init__(self, length, bad=(), error=DataError):
        self.length, self.bad, self.error = length, bad, error
        self.signature = {"image": (np.dtype(np.float64), (2,)), "label": (np.dtype(np.int32), ())}
        self.loaded = []

    def __len__(self):
        return self.length

    def load(self, index, seed):
        self.loaded.append(index)
        if index in self.bad:
            raise self.error(f"echo.data: record {index} is damaged.")
        return {"image": np.array([seed, index], np.float64), "label": np.int32(index)}


def expected_batches(length, batch_size, shards, shard, seed, epochs, keep_remainder=False):
    """The stream by its definition: lists of (position, index, seed)."""

    def derive(*key):
        return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0])

    batches, stride = [], batch_size * shards
    for epoch in range(epochs):
        order = np.random.RandomState(derive(0, epoch, 0)).permutation(length).tolist()
        rows = [(epoch * length + at, one, derive(1, epoch, one)) for at, one in enumerate(order)]
        for start in range(0, length if keep_remainder else length - stride + 1, stride):
            batches.append(rows[start + shard * batch_size :][:batch_size])
    return [batch for batch in batches if batch]


def rows_of(batch):
    assert batch["image"][:, 1].tolist() == batch["label"].tolist()
    seeds = batch["image"][:, 0].astype(np.int64).tolist()
    return list(zip(batch["position"].tolist(), batch["label"].tolist(), seeds))


@contextlib.contextmanager
def job(source, **arguments):
    """Yields the pipeline on compute ranks, and None on preprocessors once they have served."""
    pipeline = Pipeline(dataset=source, **arguments)
    try:
        yield pipeline if pipeline.take_role() == "compute" else None
    finally:
        end_job(pipeline)


def end_job(*pipelines):
    for pipeline in pipelines:
        pipeline._feed.close()
    MPI.COMM_WORLD.barrier()
    roles.release()


def read_all(pipeline, steps=None):
    batches = []
    with tf.Graph().as_default():
        examples = pipeline.get_examples()
        with tf.train.MonitoredTrainingSession() as session:
            while not session.should_stop() and len(batches) != steps:
                batches.append(rows_of(session.run(examples)))
    return batches
