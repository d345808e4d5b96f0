"""The cost of a whole `grc.step` on one thread: compensate, compress, update, decompress.

The floor is `tf.assign_add(residual, gradient)`, the least that error feedback can cost.
"""

from typing import Callable, Dict, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.benchmarks import stock_ops
from gradwire.benchmarks.timing import median_seconds, print_table, print_target
from gradwire.compression import grace_from_params

SIDE = 2048
RATIO = 0.01
MULTIPLES = (1, 2, 5, 10)
FLOOR, STOCK = "floor", "stock-op top-k"

Build = Callable[[tf.Tensor], tf.Tensor]


def floor(gradient: tf.Tensor) -> tf.Tensor:
    return tf.assign_add(tf.Variable(tf.zeros(gradient.shape)), gradient)


def gradwire_step(compressor: str) -> Build:
    params = {"compressor": compressor, "memory": "residual", "compress_ratio": RATIO}
    return lambda gradient: grace_from_params(params).step(gradient, "gradient")


def measure(builds: Mapping[str, Build], multiple: int, rounds: int) -> Dict[str, float]:
    """Seconds for a generated gradient of `multiple` times 2048 x 2048 elements."""
    values = 0.003 * np.random.RandomState(0).standard_t(4, (multiple * SIDE, SIDE))
    with tf.Graph().as_default():
        gradient = tf.Variable(tf.zeros(values.shape))
        # Reading an element keeps every op alive, without copying the result out.
        probes = {name: build(gradient.value())[0, 0] for name, build in builds.items()}
        with tf.Session(config=tf.ConfigProto(intra_op_parallelism_threads=1)) as session:
            session.run(tf.global_variables_initializer())
            gradient.load(values, session)
            runs = {name: session.make_callable(probe) for name, probe in probes.items()}
            return median_seconds(runs, rounds, calls=5)


def main() -> None:
    builds: Dict[str, Build] = {FLOOR: floor, STOCK: lambda g: stock_ops.top_k_step(g, RATIO)}
    builds.update({name: gradwire_step(name) for name in ("topk", "fp16")})
    seconds = measure(builds, 1, rounds=12)
    print_table(
        f"One step on a {SIDE}x{SIDE} gradient: one thread, {cc_ops.instruction_set()}, "
        f"ratio {RATIO}, with a residual",
        ["", "ms", "floors"],
        [[name, f"{1000 * s:.2f}", f"{s / seconds[FLOOR]:.1f}"] for name, s in seconds.items()],
    )
    speed_up = seconds[STOCK] / seconds["topk"]
    print_target("top-k is at least 10x faster than stock ops", f"{speed_up:.1f}x", speed_up >= 10)

    sweep = {m: measure({FLOOR: floor, "topk": gradwire_step("topk")}, m, 6) for m in MULTIPLES}
    per_element = {m: 1e9 * times["topk"] / (m * SIDE**2) for m, times in sweep.items()}
    print_table(
        "Top-k by size",
        ["elements", "ms", "ns each", "floors"],
        [
            [
                f"{m * SIDE**2:,}",
                f"{1000 * times['topk']:.2f}",
                f"{per_element[m]:.2f}",
                f"{times['topk'] / times[FLOOR]:.1f}",
            ]
            for m, times in sweep.items()
        ],
    )
    growth = max(per_element.values()) / per_element[1]
    print_target("the cost per element grows at most 1.5x", f"{growth:.2f}x", growth <= 1.5)


if __name__ == "__main__":
    main()
