"""Small graphs and checks that the tests on ranks share."""

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.compression import grace_from_params

# Registered by tests/rank_worker.py in jobs of three ranks.
OUTER_RANKS = hvd.ProcessSet([0, 2])


def gradient(shape, rank, step=0, salt=0):
    """Any rank can work out any other's."""
    random = np.random.RandomState([rank, step, salt])
    return np.asarray(random.standard_t(4, shape), np.float32)


def topk(ratio=0.1, **others):
    return grace_from_params({"compressor": "topk", "compress_ratio": ratio, **others})


def from_all_ranks(value):
    """By mpi4py, so that no check rests on the collectives under test."""
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(value)


def assert_same_on_all_ranks(arrays):
    mine = [np.asarray(array).tobytes() for array in arrays]
    for rank, theirs in enumerate(from_all_ranks(mine)):
        assert theirs == mine, f"rank {rank} has other values than {arrays}"


class LinearLoss:
    """Zero-initialised variables, and a loss whose gradients are exactly what is fed."""

    def __init__(self, shapes, use_resource=False):
        self.shapes = list(shapes)
        self.variables = [
            tf.Variable(tf.zeros(shape), name=f"w{number}", use_resource=use_resource)
            for number, shape in enumerate(shapes)
        ]
        self.inputs = [tf.placeholder(tf.float32, shape) for shape in shapes]
        pairs = zip(self.variables, self.inputs)
        self.loss = tf.add_n([tf.reduce_sum(variable * fed) for variable, fed in pairs])

    def gradients(self, rank, step):
        return [gradient(shape, rank, step, salt) for salt, shape in enumerate(self.shapes)]

    def feed(self, step, poison=None):
        """`poison` replaces one element of the last gradient on the last rank."""
        values = self.gradients(hvd.rank(), step)
        if poison is not None and hvd.rank() == hvd.size() - 1:
            values[-1].flat[-1] = poison
        return dict(zip(self.inputs, values))


def started_session():
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    return session
