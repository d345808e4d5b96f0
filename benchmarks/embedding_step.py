"""A step on a large embedding table, beside Horovod's own exchange of `IndexedSlices`."""

from typing import Any, Callable, Dict, Optional, Tuple

import horovod.tensorflow as horovod
import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.benchmarks.timing import print_table, print_target, slowest_median_seconds
from gradwire.compression import grace_from_params
from gradwire.graphs import session_config

LOOKUPS, WIDTH, TABLES = 4096, 64, (1_000_000, 5_000_000)
HOROVOD, TOP_K = "Horovod", "topk at 0.01"
CONTENDERS: Dict[str, Optional[Dict[str, Any]]] = {
    HOROVOD: None,
    "none": {"compressor": "none"},
    TOP_K: {"compressor": "topk", "compress_ratio": 0.01},
    # Fewer elements than a step touches in either table, so that top-k has to choose.
    "topk at 0.0001": {"compressor": "topk", "compress_ratio": 0.0001},
}
# A residual gets its memory from the system page by page, as rows are first written.
_SETTLING_STEPS = 500


def _steps(rows: int) -> Tuple[Dict[str, Callable[[], Any]], tf.Session]:
    """All contenders train one table. A step returns the bytes that it sent."""
    table = tf.get_variable("table", [rows, WIDTH], initializer=tf.random_uniform_initializer())
    ids = tf.placeholder(tf.int32, [LOOKUPS])
    loss = tf.reduce_mean(tf.square(tf.gather(table, ids)))
    random, session = np.random.RandomState(hvd.rank()), tf.Session(config=session_config())

    def step_of(params: Optional[Dict[str, Any]]) -> Callable[[], Any]:
        descent = tf.train.GradientDescentOptimizer(0.1)
        if params is None:
            train = horovod.DistributedOptimizer(descent).minimize(loss)
            sent = tf.constant(LOOKUPS * (4 * WIDTH + 4))
        else:
            optimizer = hvd.DistributedOptimizer(descent, grace=grace_from_params(params))
            train, sent = optimizer.minimize(loss), optimizer.traffic.sent
        return lambda: session.run([train, sent], {ids: random.randint(rows, size=LOOKUPS)})[1]

    steps = {name: step_of(params) for name, params in CONTENDERS.items()}
    session.run(table.initializer)
    return steps, session


def main() -> None:
    hvd.init()
    for rows in TABLES:
        with tf.Graph().as_default():
            steps, session = _steps(rows)
        with session:
            sent = {
                name: max(step() for _ in range(_SETTLING_STEPS)) for name, step in steps.items()
            }
            seconds = slowest_median_seconds(steps, rounds=10, calls=10)
        if hvd.rank() > 0:
            continue
        ratios = {name: each / seconds[HOROVOD] for name, each in seconds.items()}
        print_table(
            f"{LOOKUPS:,} random rows a step of a table of {rows:,} x {WIDTH}, "
            f"on {hvd.size()} ranks over shared memory",
            ["", "ms", "of Horovod", "most bytes sent"],
            [
                [name, f"{1000 * seconds[name]:.2f}", f"{ratios[name]:.2f}x", f"{sent[name]:,}"]
                for name in steps
            ],
        )
        cost = ratios[TOP_K]
        print_target("top-k takes at most 2x Horovod's sparse step", f"{cost:.2f}x", cost <= 2)


if __name__ == "__main__":
    main()
