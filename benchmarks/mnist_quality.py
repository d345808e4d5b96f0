"""Trains one MNIST network under every compressor, each chosen by its name alone.

Run on all ranks as `-m gradwire.benchmarks.mnist_quality DATA [COMPRESSOR ...]`.
"""

import sys
import time
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire import kungfu
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.compression import grace_from_params, registry
from gradwire.graphs import session_config
from gradwire.pipelines.io.mnist import CLASSES, SIDE, Digits, read_digits

STEPS = 2500
BATCH_SIZE = 24
LEARNING_RATE = 0.003
DENSE = "none"
ALLOWED_GAP = 1.5

_TEST_BATCH_SIZE = 250


class Outcome(NamedTuple):
    accuracy: float
    """On the test images, in percent."""
    payload_bytes: float
    """Rank 0's mean over the steps."""
    received_bytes: float
    learning_rate: float
    seconds: float


def network(images: tf.Tensor) -> tf.Tensor:
    """That of examples/mnist_monitored_session.py, which is not installed with the package."""
    features = tf.expand_dims(tf.cast(images, tf.float32), -1) / 255
    for filters in (16, 32):
        features = tf.layers.max_pooling2d(
            tf.layers.conv2d(features, filters, 5, activation=tf.nn.relu), 2, 2
        )
    hidden = tf.layers.dense(tf.layers.flatten(features), 128, tf.nn.relu)
    return tf.layers.dense(hidden, CLASSES)


def _batches(examples: int, steps: int, seed: int = 0) -> Iterator[np.ndarray]:
    """This rank's rows of the same shuffled epochs, whatever the compressor."""
    random, wanted = np.random.RandomState(seed), steps * hvd.size() * BATCH_SIZE
    order = np.concatenate([random.permutation(examples) for _ in range(0, wanted, examples)])
    return iter(order[:wanted].reshape(steps, hvd.size(), BATCH_SIZE)[:, hvd.rank()])


def train(
    compressor: str, training: Digits, test: Digits, steps: int = STEPS, **params: Any
) -> Outcome:
    grace = grace_from_params(registry.complete({"compressor": compressor, **params}))
    rate = LEARNING_RATE * grace.compressor.learning_rate_factor
    return fit(
        lambda adam: hvd.DistributedOptimizer(adam, grace=grace), rate, training, test, steps
    )


def fit(
    distribute: Callable[[tf.train.Optimizer], Any],
    rate: float,
    training: Digits,
    test: Digits,
    steps: int,
    seed: int = 0,
) -> Outcome:
    """Trains with Adam inside the optimizer that `distribute` makes, and tests the mean model."""
    started = time.perf_counter()
    with tf.Graph().as_default():
        tf.set_random_seed(seed)
        images = tf.placeholder(tf.uint8, [None, SIDE, SIDE])
        labels = tf.placeholder(tf.int64, [None])
        logits = network(images)
        step = tf.train.get_or_create_global_step()
        adam = tf.train.AdamOptimizer(tf.train.polynomial_decay(rate, step, steps, 0.0))
        optimizer = distribute(adam)
        update = optimizer.minimize(tf.losses.sparse_softmax_cross_entropy(labels, logits), step)
        with tf.Session(config=session_config()) as session:
            session.run(tf.global_variables_initializer())
            session.run(kungfu.BroadcastGlobalVariablesOp())
            counts = [optimizer.traffic.sent, optimizer.traffic.received]
            learn = session.make_callable([update, counts], [images, labels])
            moved = [
                learn(training.images[rows], training.labels[rows])[1]
                for rows in _batches(len(training.labels), steps, seed)
            ]
            pieces = np.array_split(test.images, -(-len(test.images) // _TEST_BATCH_SIZE))
            with kungfu.mean_model(session, tf.trainable_variables()):
                scores = np.concatenate([session.run(logits, {images: piece}) for piece in pieces])
    accuracy = 100 * np.mean(scores.argmax(axis=1) == test.labels)
    sent, received = np.mean(moved, axis=0).tolist()
    return Outcome(accuracy, sent, received, rate, time.perf_counter() - started)


def report(outcomes: Dict[str, Outcome], ranks: int) -> None:
    # Rounded, so that a gap of exactly the limit is not lost to the subtraction.
    gaps = {
        name: round(outcomes[DENSE].accuracy - outcome.accuracy, 6)
        for name, outcome in outcomes.items()
    }
    print_table(
        f"MNIST on {ranks} ranks: {STEPS} steps of {BATCH_SIZE} images each, Adam with a "
        "rate that falls linearly to 0",
        ["", "accuracy %", "below dense", "bytes a step", "learning rate", "seconds", ""],
        [
            [
                name,
                f"{outcome.accuracy:.2f}",
                f"{gaps[name]:.2f}",
                f"{outcome.payload_bytes:,.0f}",
                f"{outcome.learning_rate:g}",
                f"{outcome.seconds:.0f}",
                "met" if gaps[name] <= ALLOWED_GAP else "MISSED",
            ]
            for name, outcome in outcomes.items()
        ],
    )
    worst = max(gaps, key=gaps.__getitem__)
    print_target(
        f"each is within {ALLOWED_GAP} points of dense",
        f"the furthest below is {worst}, by {gaps[worst]:.2f}",
        gaps[worst] <= ALLOWED_GAP,
    )


def main(folder: Path, wanted: Sequence[str]) -> None:
    chosen = [registry.complete({"compressor": name})["compressor"] for name in wanted]
    training, test = read_digits(folder, "train"), read_digits(folder, "t10k")
    hvd.init()
    outcomes = {}
    for name in dict.fromkeys([DENSE, *(chosen or registry.COMPRESSORS)]):
        outcomes[name] = train(name, training, test)
        if hvd.rank() == 0:
            print(f"{name}: {outcomes[name].accuracy:.2f}%", file=sys.stderr, flush=True)
    if hvd.rank() == 0:
        report(outcomes, hvd.size())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
