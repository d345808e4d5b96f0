"""A training step of the tiny U-Net on two ranks of one host, with and without an exchange."""

from typing import Any, Callable, Dict

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.benchmarks import stock_ops
from gradwire.benchmarks.timing import print_table, print_target, slowest_median_seconds
from gradwire.compression import grace_from_params
from gradwire.estimators.sessions import session_config
from gradwire.estimators.unet import UNet_v1
from gradwire.models.segmentation_losses import LOSSES

BATCH_SHAPE = (2, 64, 64, 1)
RATIO = 0.01
ALONE, TOP_K = "no exchange", "gradwire topk"

Minimize = Callable[[tf.train.Optimizer, tf.Tensor], tf.Operation]


def _with_stock_ops(optimizer: tf.train.Optimizer, loss: tf.Tensor) -> tf.Operation:
    pairs = optimizer.compute_gradients(loss)
    return optimizer.apply_gradients(
        (stock_ops.top_k_step(gradient, RATIO, hvd.size()), variable)
        for gradient, variable in pairs
    )


def _with_gradwire(compressor: str) -> Minimize:
    grace = grace_from_params({"compressor": compressor, "compress_ratio": RATIO})
    return lambda optimizer, loss: hvd.DistributedOptimizer(optimizer, grace=grace).minimize(loss)


def _training_step(minimize: Minimize) -> Callable[[], Any]:
    """On generated noise, a new batch each step, which differs between the ranks."""
    random = np.random.RandomState(hvd.rank())
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        images = tf.placeholder(tf.float32, BATCH_SHAPE)
        _, logits = UNet_v1().build_model(images)
        loss = LOSSES["adaptive_loss"](logits, tf.cast(images > 0.9, tf.float32))
        train = minimize(tf.train.RMSPropOptimizer(1e-4, 0.9, 0.8, centered=True), loss)
        session = tf.Session(config=session_config())
        session.run(tf.global_variables_initializer())
    return lambda: session.run(train, {images: random.uniform(-1, 1, BATCH_SHAPE)})


def main() -> None:
    hvd.init()
    ways: Dict[str, Minimize] = {
        ALONE: lambda optimizer, loss: optimizer.minimize(loss),
        "Horovod dense": lambda optimizer, loss: hvd.DistributedOptimizer(optimizer).minimize(loss),
        "stock-op top-k": _with_stock_ops,
        "gradwire none": _with_gradwire("none"),
        TOP_K: _with_gradwire("topk"),
    }
    steps = {name: _training_step(minimize) for name, minimize in ways.items()}
    seconds = slowest_median_seconds(steps, 12, 6)
    if hvd.rank() == 0:
        print_table(
            f"A U-Net step on {hvd.size()} ranks, two 64x64 crops each, over shared memory",
            ["", "ms", "of no exchange"],
            [
                [name, f"{1000 * s:.1f}", f"{s / seconds[ALONE]:.3f}x"]
                for name, s in seconds.items()
            ],
        )
        cost = seconds[TOP_K] / seconds[ALONE]
        print_target("top-k takes at most 1.10x no exchange", f"{cost:.3f}x", cost <= 1.10)


if __name__ == "__main__":
    main()
