"""A small problem in TensorFlow, and the update rules on it in NumPy, for all ranks at once."""

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import kungfu
from tests.graph_helpers import gradient

RATE, MOMENTUM = 0.1, 0.5
SIZE, TABLE = 40, (4, 2)


def first_weights(rank):
    return gradient(SIZE + 8, rank, salt=1)


def pull(rank, step):
    return gradient(SIZE, rank, step, salt=2)


def true_gradient(weights, rank, step):
    """It depends on the weights, so it shows whether it was taken before they were averaged."""
    return weights + np.pad(pull(rank, step), (0, 8))


def momentum():
    return tf.train.MomentumOptimizer(RATE, MOMENTUM)


class Problem:
    """A vector, a table with sparse gradients, and a variable without any. Ranks start apart."""

    def __init__(self, use_resource=False):
        self.rank = kungfu.current_rank()
        first = first_weights(self.rank)
        values = {"vector": first[:SIZE], "table": first[SIZE:].reshape(TABLE), "idle": first[0]}
        # Collectives must not depend on the order in which a rank builds its graph.
        made = {
            name: tf.Variable(values[name], name=name, use_resource=use_resource)
            for name in sorted(values, reverse=self.rank == 1)
        }
        self.vector, self.table, self.idle = (made[name] for name in values)
        self.pull = tf.placeholder(tf.float32, [SIZE])
        self.loss = self.compute_loss()

    def compute_loss(self):
        rows = tf.gather(self.table, [3, 1, 0, 2])
        linear = tf.reduce_sum(self.vector * self.pull)
        return tf.nn.l2_loss(self.vector) + linear + tf.nn.l2_loss(rows)

    def feed(self, step, overflows=False):
        value = pull(self.rank, step)
        value[0] = np.inf if overflows else value[0]
        return {self.pull: value}

    def weights(self, session):
        return np.concatenate([value.ravel() for value in session.run([self.vector, self.table])])


class Simulation:
    def __init__(self, ranks):
        self.weights = np.array([first_weights(rank) for rank in range(ranks)], np.float64)
        self.slots = np.zeros_like(self.weights)

    def gradients(self, step):
        return np.array([true_gradient(own, rank, step) for rank, own in enumerate(self.weights)])

    def apply(self, gradients, ranks=slice(None)):
        self.slots[ranks] = MOMENTUM * self.slots[ranks] + gradients[ranks]
        self.weights[ranks] -= RATE * self.slots[ranks]

    def sgd(self, step):
        self.apply(np.broadcast_to(self.gradients(step).mean(0), self.weights.shape))

    def averaging(self, step, alpha, every=1):
        gradients = self.gradients(step)
        if step % every == 0:
            self.weights = (1 - alpha) * self.weights + alpha * self.weights.mean(0)
        self.apply(gradients)

    def adaptive(self, step, change_step, alpha=0.1):
        if step >= change_step:
            return self.sgd(step)
        self.averaging(step, alpha)
        if step + 1 == change_step:
            self.weights[:], self.slots[:] = self.weights[0], self.slots[0]


# By name: the optimizer, its arguments, and the same in the simulation.
RULES = {
    "sgd": (kungfu.SynchronousSGDOptimizer, {}, Simulation.sgd, {}),
    "mean": (kungfu.SyncModelAveragingSGDOptimizer, {}, Simulation.averaging, {"alpha": 1}),
    "averaging": (kungfu.SynchronousAveragingOptimizer, {}, Simulation.averaging, {"alpha": 0.1}),
    "every": (
        kungfu.SynchronousAveragingOptimizer,
        {"alpha": 0.5, "every": 3},
        Simulation.averaging,
        {"alpha": 0.5, "every": 3},
    ),
    "adaptive": (
        kungfu.AdaptiveSGDOptimizer,
        {"change_step": 3},
        Simulation.adaptive,
        {"change_step": 3},
    ),
}


def distributed(name, optimizer):
    return RULES[name][0](optimizer, **RULES[name][1])


def simulate(name, simulation, step):
    RULES[name][2](simulation, step, **RULES[name][3])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=False)
