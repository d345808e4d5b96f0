"""Times a training step under several exchanges, side by side, over whatever joins the ranks.

All ranks run it as `-m benchmarks.exchanges OUT.json MODEL CONTENDER ...`. A contender is one of
`PEERS`, or a row as `compare` takes it. A step without any exchange is always timed too.
"""

import json
import math
import sys
import timeit
from pathlib import Path
from typing import Any, Dict, List

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from benchmarks.link_models import MODELS
from benchmarks.stock_ops import top_k_step
from gradwire.compression import grace_from_params
from gradwire.compression.planning.auto import TIMED_STEPS
from gradwire.gathering.values import allgather_object
from gradwire.graphs import session_config
from gradwire.jobs.comparison import Row
from gradwire.sparse import densify

ALONE, STOCK = "no exchange", "stock top-k"
_HOROVOD = {"Horovod": hvd.Compression.none, "Horovod fp16": hvd.Compression.fp16}
PEERS = (*_HOROVOD, STOCK)

# A machine's speed changes within a second, so turns are short and many.
_TURNS, _TURN_SECONDS = 36, 0.1


class _Contender:
    """Built in the default graph."""

    def __init__(self, model: str, name: str) -> None:
        tf.set_random_seed(0)
        loss, optimizer, self._feed = MODELS[model]()
        self._random = np.random.RandomState(hvd.rank())
        self.grace: Any = None
        if name in _HOROVOD:
            optimizer = hvd.DistributedOptimizer(
                optimizer, compression=_HOROVOD[name], sparse_as_dense=True
            )
        elif name not in (ALONE, STOCK):
            row = Row.parse(name)
            params = {"compressor": row.compressor, "compress_ratio": row.ratio}
            self.grace = grace_from_params(params)
            exchange = dict(row.settings).get("sync", "gradients")
            optimizer = hvd.DistributedOptimizer(optimizer, grace=self.grace, exchange=exchange)
        gradients, weights = zip(*optimizer.compute_gradients(loss))
        # Also without an exchange: Adam is faster on a dense gradient than on an embedding's rows.
        dense = [densify(gradient) for gradient in gradients]
        if name == STOCK:
            for gradient, weight in zip(dense, weights):
                gradient.set_shape(weight.shape)
            dense = [top_k_step(gradient, 0.01, hvd.size()) for gradient in dense]
        self._train = optimizer.apply_gradients(list(zip(dense, weights)))
        self.traffic = optimizer.traffic if self.grace else None
        self._session = tf.Session(config=session_config())
        self._session.run(tf.global_variables_initializer())

    def step(self, *fetches: tf.Tensor) -> Any:
        return self._session.run([self._train, *fetches], self._feed(self._random))[1:]

    def time(self, steps: int) -> List[float]:
        allgather_object(None)  # The ranks start together.
        self.step()  # It refills the caches.
        return timeit.repeat(self.step, number=1, repeat=steps)


def _take_turns(contenders: Dict[str, _Contender]) -> Dict[str, float]:
    """The slower rank's median step."""
    typical = {}
    for name, each in contenders.items():
        warm_up = each.time(TIMED_STEPS + 1 if name == "auto" else 1)
        typical[name] = max(allgather_object(warm_up[-1]))
    seconds: Dict[str, List[float]] = {name: [] for name in contenders}
    for turn in range(_TURNS):
        # In another order each time, so that none always follows the same one.
        for name in np.random.RandomState(turn).permutation(list(contenders)):
            # A contender whose step is longer than a turn takes fewer turns.
            if turn % math.ceil(typical[name] / _TURN_SECONDS) == 0:
                seconds[name] += contenders[name].time(max(2, round(_TURN_SECONDS / typical[name])))
    return {name: max(allgather_object(float(np.median(each)))) for name, each in seconds.items()}


def main(out: str, model: str, *names: str) -> None:
    hvd.init()
    hvd.use_kernels(is_built_in=True)  # For the peers too, so that only the exchange differs.
    contenders = {}
    for name in (ALONE, *names):
        with tf.Graph().as_default():
            contenders[name] = _Contender(model, name)
    figures: Dict[str, Dict[str, Any]] = {}
    for name, seconds in _take_turns(contenders).items():
        each, figures[name] = contenders[name], {"seconds": seconds}
        if each.traffic:
            received, dense = each.step(each.traffic.received, each.traffic.dense)
            figures[name].update(received=int(received), dense=int(dense))
        if name == "auto":
            figures[name]["reason"] = each.grace.choice.reason
    if hvd.rank() == 0:
        Path(out).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
