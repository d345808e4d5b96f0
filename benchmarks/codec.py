"""The cost of a whole `grc.step` on one thread: compensate, compress, update, decompress.

The floor is `tf.assign_add(residual, gradient)`, the least that error feedback can cost.
"""

from typing import Callable, Dict, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.benchmarks import stock_ops
from gradwire.benchmarks.timing import median_seconds, print_table, print_target
from gradwire.compression import Communicator, grace_from_params, registry

SIDE = 2048
RATIO = 0.01
MULTIPLES = (1, 2, 5, 10)
STACKED = ("topk+sign", "topk+qsgd", "topk+fp16", "randomk+u8bit")
FLOOR, STOCK = "floor", "stock-op top-k"

# The most floors that each may take. The others may take 8.
_TARGETS = {
    **dict.fromkeys(["fp16", "signsgd", "signum", "efsignsgd", "onebit"], 5),
    **dict.fromkeys(["topk", "dgc", "threshold", "randomk"], 5),
    "sketch": 12,
}

Build = Callable[[tf.Tensor], tf.Tensor]


def floor(gradient: tf.Tensor) -> tf.Tensor:
    return tf.assign_add(tf.Variable(tf.zeros(gradient.shape)), gradient)


def communicator(compressor: str) -> Communicator:
    """With a residual, or the compressor's own kind of error feedback."""
    params = registry.complete({"compressor": compressor, "compress_ratio": RATIO})
    if params["memory"] == "none":
        # These would diverge under full feedback. A decay keeps them finite, for the same work.
        params.update(memory="residual", memory_beta=0.001)
    return grace_from_params(params)


def gradwire_step(compressor: str) -> Build:
    return lambda gradient: communicator(compressor).step(gradient, "gradient")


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
            seconds = median_seconds(runs, rounds, calls=5)
            # An overflow would have been a short cut.
            assert np.isfinite([run() for run in runs.values()]).all()
            return seconds


def main() -> None:
    builds: Dict[str, Build] = {FLOOR: floor, STOCK: lambda g: stock_ops.top_k_step(g, RATIO)}
    builds.update({name: gradwire_step(name) for name in registry.COMPRESSORS})
    builds.update({name: gradwire_step(name) for name in STACKED})
    seconds = measure(builds, 1, rounds=12)
    floors = {name: each / seconds[FLOOR] for name, each in seconds.items()}
    targets = {name: _TARGETS.get(name, 8) for name in registry.COMPRESSORS}
    print_table(
        f"One step on a {SIDE}x{SIDE} gradient: one thread, {cc_ops.instruction_set()}, "
        f"ratio {RATIO}, with error feedback",
        ["", "ms", "floors", "target"],
        [
            [name, f"{1000 * each:.2f}", f"{floors[name]:.1f}", str(targets.get(name, ""))]
            for name, each in seconds.items()
        ],
    )
    missed = [name for name, most in targets.items() if floors[name] > most]
    figure = f"not {', '.join(missed)}" if missed else f"all {len(targets)}"
    print_target("each compressor is within its target", figure, not missed)
    cost = seconds["topk+sign"] / seconds["topk"]
    print_target("topk+sign costs at most 1.2x top-k", f"{cost:.2f}x", cost <= 1.2)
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
