"""Times a training step under each exchange, side by side, over whatever joins the ranks.

Run on all ranks as `-m gradwire.benchmarks.exchanges OUT.json MODEL ...`.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any, Callable, Collection, Dict, List, NamedTuple, Optional

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.benchmarks import stock_ops
from gradwire.benchmarks.link_models import MODELS, Model
from gradwire.collectives.group import Group
from gradwire.compression import grace_from_params
from gradwire.compression.planning import costs, probes
from gradwire.compression.planning.auto import TIMED_STEPS
from gradwire.gathering import allgather_object
from gradwire.graphs import session_config
from gradwire.launcher.namespaces import INTERFACE
from gradwire.sparse import densify

RATIO = 0.01
ALONE, DENSE, FP16, STOCK = "no exchange", "Horovod dense", "Horovod fp16", "stock-op top-k"
NONE, TOP_K, AUTO = "gradwire none", "gradwire topk", "gradwire auto"
PEERS = (DENSE, FP16, STOCK)
OURS = {NONE: "none", TOP_K: "topk", AUTO: "auto"}

# A machine's speed changes within a second, so turns are short and many.
_ROUNDS, _TURN_SECONDS = 36, 0.1
_BRIEF_SECONDS = 0.06


class Contender(NamedTuple):
    step: Callable[..., Any]
    shapes: List[List[int]]
    received: Optional[tf.Tensor] = None
    grace: Any = None


def _contender(build: Callable[[], Model], name: str) -> Contender:
    random, received, grace = np.random.RandomState(hvd.rank()), None, None
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        loss, optimizer, feed = build()
        shapes = [each.shape.as_list() for each in tf.trainable_variables()]
        if name in OURS:
            grace = grace_from_params({"compressor": OURS[name], "compress_ratio": RATIO})
            optimizer = hvd.DistributedOptimizer(optimizer, grace=grace)
        elif name in (DENSE, FP16):
            compression = hvd.Compression.fp16 if name == FP16 else hvd.Compression.none
            optimizer = hvd.DistributedOptimizer(
                optimizer, compression=compression, sparse_as_dense=True
            )
        pairs = optimizer.compute_gradients(loss)
        # Also without an exchange: Adam is faster on a dense gradient than on an embedding's rows.
        pairs = [(densify(gradient), variable) for gradient, variable in pairs]
        if name == STOCK:
            pairs = [(_stock_top_k(gradient, variable), variable) for gradient, variable in pairs]
        train = optimizer.apply_gradients(pairs)
        if name in OURS:
            received = optimizer.traffic.received
        session = tf.Session(config=session_config())
        session.run(tf.global_variables_initializer())
    return Contender(
        lambda *more: session.run([train, *more], feed(random)), shapes, received, grace
    )


def _stock_top_k(gradient: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
    gradient.set_shape(variable.shape)
    return stock_ops.top_k_step(gradient, RATIO, hvd.size())


def _arrived_bytes() -> int:
    """Through this host's interface so far; 0 unless the benchmark has made the hosts."""
    fields = Path("/proc/self/net/dev").read_text().partition(f" {INTERFACE}:")[2].split()
    return int(fields[0]) if fields and hvd.local_size() < hvd.size() else 0


def _seconds_of(step: Callable[[], Any]) -> float:
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def take_turns(
    contenders: Dict[str, Contender], close: Collection[str], rounds: int = _ROUNDS
) -> Dict[str, Dict[str, float]]:
    """The slower rank's median step, and rank 0's bytes a step by its interface's counter."""
    typical = {}
    for name, each in contenders.items():
        warm_up = [_seconds_of(each.step) for _ in range(TIMED_STEPS + 2 if name == AUTO else 2)]
        typical[name] = max(allgather_object(warm_up[-1]))
    seconds: Dict[str, List[float]] = {name: [] for name in contenders}
    arrived = dict.fromkeys(contenders, 0)
    for number in range(rounds):
        # In another order each time, so that none always follows the same one.
        for name in np.random.RandomState(number).permutation(list(contenders)):
            each, calls = contenders[name], max(2, round(_TURN_SECONDS / typical[name]))
            # Slow contenders that are not `close` to the others take fewer turns.
            slowness = 1 if name in close else math.ceil(typical[name] / _BRIEF_SECONDS)
            if number % min(slowness, rounds // 2):
                continue
            allgather_object(None)
            each.step()  # It refills the caches.
            before = _arrived_bytes()
            seconds[name] += [_seconds_of(each.step) for _ in range(calls)]
            arrived[name] += _arrived_bytes() - before
    by_rank = allgather_object({name: float(np.median(each)) for name, each in seconds.items()})
    return {
        name: {
            "seconds": max(rank[name] for rank in by_rank),
            "counted_bytes": arrived[name] / len(seconds[name]),
        }
        for name in contenders
    }


def measure(model: str) -> Dict[str, Dict[str, Any]]:
    hvd.use_kernels(is_built_in=True)  # For the peers too, so that only the exchange differs.
    contenders = {name: _contender(MODELS[model], name) for name in (ALONE, *PEERS, *OURS)}
    figures: Dict[str, Dict[str, Any]] = take_turns(contenders, close=(ALONE, TOP_K, AUTO))
    link = probes.measure_link(Group())
    for name in OURS:
        each = contenders[name]
        params = {"compressor": OURS[name], "compress_ratio": RATIO}
        codec = probes.measure_codec(
            each.grace.choice.params if name == AUTO else params, each.shapes
        )
        cost = costs.cost_of(codec, codec.params["communicator"], link, hvd.size())
        figures[name].update(
            setting=codec.name,
            reported_bytes=int(each.step(each.received)[1]),
            predicted_seconds=figures[ALONE]["seconds"] + max(allgather_object(cost.seconds)),
        )
    return figures


def main(out: Path, models: List[str]) -> None:
    hvd.init()
    figures = {model: measure(model) for model in models}
    if hvd.rank() == 0:
        out.write_text(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
