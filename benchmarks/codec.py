"""The cost of a whole `grc.step` on one thread: compensate, compress, update, decompress.

The floor is `tf.assign_add(residual, gradient)`, the least that error feedback can cost.
"""

import statistics
import timeit
from typing import Dict, List

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.harness import print_table
from benchmarks.stock_ops import top_k_step
from gradwire import cc_ops
from gradwire.compression import grace_from_params, registry

SHAPE, RATIO = (2048, 2048), 0.01
_TURNS, _CALLS = 12, 5


def _step(compressor: str, gradient: tf.Tensor) -> tf.Tensor:
    """With a residual, or the compressor's own kind of error feedback."""
    params = registry.complete({"compressor": compressor, "compress_ratio": RATIO})
    if params["memory"] == "none":
        # These would diverge under full feedback. A decay keeps them finite, for the same work.
        params.update(memory="residual", memory_beta=0.001)
    return grace_from_params(params).step(gradient, compressor)


def main() -> None:
    gradient = tf.Variable(tf.zeros(SHAPE))
    results = {
        "floor": tf.assign_add(tf.Variable(tf.zeros(SHAPE)), gradient),
        "stock top-k": top_k_step(gradient.value(), RATIO),
        **{name: _step(name, gradient.value()) for name in (*registry.COMPRESSORS, "topk+sign")},
    }
    seconds: Dict[str, List[float]] = {name: [] for name in results}
    with tf.Session(config=tf.ConfigProto(intra_op_parallelism_threads=1)) as session:
        session.run(tf.global_variables_initializer())
        gradient.load(0.003 * np.random.RandomState(0).standard_t(4, SHAPE), session)
        # Reading an element keeps every op alive, without copying the result out.
        runs = {name: session.make_callable(result[0, 0]) for name, result in results.items()}
        for _ in range(_TURNS):
            for name, run in runs.items():
                # This first call refills the caches. An overflow would be a short cut.
                assert np.isfinite(run())
                seconds[name] += timeit.repeat(run, number=1, repeat=_CALLS)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    floor = medians["floor"]
    print_table(
        f"One step on a gradient of {SHAPE}: {cc_ops.instruction_set()}, ratio {RATIO}",
        ["", "ms", "floors"],
        [[name, f"{1000 * each:.2f}", f"{each / floor:.1f}"] for name, each in medians.items()],
    )
