"""A U-Net step with `--sync updates` at 10 Mb/s, and the bytes that cross a link.

Run as `-m gradwire.benchmarks.fewest_bytes`. It starts itself on the ranks of two hosts.
"""

import json
import sys
from pathlib import Path
from typing import Any, Dict

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.benchmarks.link_models import unet
from gradwire.benchmarks.exchanges import ALONE, Contender, take_turns
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.benchmarks.two_hosts import two_hosts
from gradwire.compression import grace_from_params
from gradwire.errors import SetupError
from gradwire.graphs import session_config
from gradwire.jobs.comparison import Row

MBITS, MOST_COST, MOST_SHARE = 10, 1.15, 0.55
FEWER_BYTES = {"topk+sign@0.01@sync=updates": 300, "topk+sign@0.001@sync=updates": 2000}
FLAT, TWO_LEVELS = "topk@0.01", "topk@0.01@communicator=hierarchical"

Figures = Dict[str, Dict[str, float]]


def _contender(name: str) -> Contender:
    random, received = np.random.RandomState(hvd.rank()), None
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        loss, optimizer, feed = unet()
        shapes = [each.shape.as_list() for each in tf.trainable_variables()]
        if name != ALONE:
            row = Row.parse(name)
            params = {
                "compressor": row.compressor,
                "compress_ratio": row.ratio,
                **dict(row.settings),
            }
            optimizer = hvd.DistributedOptimizer(
                optimizer,
                grace=grace_from_params(params),
                exchange=str(params.get("sync", "gradients")),
            )
        train = optimizer.minimize(loss)
        received = None if name == ALONE else optimizer.traffic.received
        session = tf.Session(config=session_config())
        session.run(tf.global_variables_initializer())
    return Contender(lambda *more: session.run([train, *more], feed(random)), shapes, received)


def on_each_rank(out: Path, *names: str) -> None:
    hvd.init()
    hvd.use_kernels(is_built_in=True)
    contenders = {name: _contender(name) for name in (ALONE, *names)}
    figures: Dict[str, Dict[str, Any]] = take_turns(contenders, close=list(contenders), rounds=24)
    for name in names:
        figures[name]["payload"] = int(contenders[name].step(contenders[name].received)[1])
    figures[ALONE]["payload"] = 4 * sum(int(np.prod(shape)) for shape in contenders[ALONE].shapes)
    if hvd.rank() == 0:
        out.write_text(json.dumps(figures))


def _net_bytes(figures: Figures, name: str) -> float:
    """Horovod's ranks talk all the time, also when there is nothing to exchange."""
    return figures[name]["counted_bytes"] - figures[ALONE]["counted_bytes"]


def _print(title: str, figures: Figures) -> None:
    dense, alone = figures[ALONE]["payload"], figures[ALONE]["seconds"]
    rows = [[ALONE, f"{1000 * alone:.1f}", "", "", "", f"{figures[ALONE]['counted_bytes']:,.0f}"]]
    for name, each in list(figures.items())[1:]:
        step = f"{1000 * each['seconds']:.1f}", f"{each['seconds'] / alone:.2f}x"
        payload = f"{each['payload']:,}", f"{dense / each['payload']:,.0f}x"
        rows.append([name, *step, *payload, f"{each['counted_bytes']:,.0f}"])
    print_table(
        title, ["", "ms", "", "bytes received", "fewer", "by the interface's counter"], rows
    )


def main() -> None:
    with two_hosts() as hosts:
        if not hosts.are_real:
            raise SetupError("This benchmark counts the bytes on a link, so it needs one.")
        slow = hosts.figures_of("updates", [FLAT, *FEWER_BYTES], MBITS)
        shared = hosts.figures_of("updates", [FLAT, TWO_LEVELS], None, slots=2)
    _print(f"A U-Net step on two hosts at {MBITS} Mb/s", slow)
    _print("On two hosts of two ranks, without a limit", shared)
    for name, least in FEWER_BYTES.items():
        fewer = slow[ALONE]["payload"] / slow[name]["payload"]
        print_target(f"{name} sends {least:,}x fewer bytes", f"{fewer:,.0f}x", fewer >= least)
    cost = min(slow[name]["seconds"] for name in FEWER_BYTES) / slow[ALONE]["seconds"]
    print_target(
        f"a step takes at most {MOST_COST}x no exchange", f"{cost:.3f}x", cost <= MOST_COST
    )
    share = shared[TWO_LEVELS]["counted_bytes"] / shared[FLAT]["counted_bytes"]
    net = _net_bytes(shared, TWO_LEVELS) / _net_bytes(shared, FLAT)
    print_target(
        f"two levels put at most {MOST_SHARE}x allgather's bytes on the link",
        f"{share:.2f}x, or {net:.2f}x without the idle traffic",
        share <= MOST_SHARE,
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        on_each_rank(Path(sys.argv[1]), *sys.argv[2:])
    else:
        main()
