"""The equivalent data rate of exchanging a model's gradients, dense and compressed.

As in KungFu's benchmark, that is 4 (ranks - 1) x the dense bytes / seconds: all that the ranks of a
ring allreduce would send and receive together. The gradients are generated.

Run on all ranks as `-m gradwire.benchmarks.allreduce_rate MODEL [COMPRESSOR ...]`.
"""

import sys
from typing import Any, Callable, Dict, List, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.benchmarks.timing import print_table, slowest_median_seconds
from gradwire.compression import grace_from_params, registry
from gradwire.errors import UsageError
from gradwire.graphs import session_config
from gradwire.jobs import weight_shapes
from gradwire.jobs.request import JobFlags
from gradwire.jobs.spec import resolve
from gradwire.jobs.weight_shapes import Shapes
from gradwire.optimizers.gradients import Reduction, reduce_gradients

HOROVOD = "Horovod dense"
COMPRESSORS = ("none", "fp16", "u8bit", "efsignsgd", "powersgd", "topk")

Exchange = Callable[[List[tf.Variable]], Sequence[Any]]


def _with_gradwire(compressor: str) -> Exchange:
    reduction = Reduction(grace_from_params(registry.complete({"compressor": compressor})))
    return lambda gradients: reduce_gradients(reduction, gradients, gradients).gradients


def _step(shapes: Shapes, exchange: Exchange) -> Callable[[], Any]:
    random = np.random.RandomState(hvd.rank())
    with tf.Graph().as_default():
        gradients = [tf.Variable(tf.zeros(shape), name=name) for name, shape in shapes.items()]
        done = tf.group(*exchange(gradients))
        config = session_config()
        # Nothing uses the results, and the graph optimiser would drop the last ops.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        session = tf.Session(config=config)
        for gradient in gradients:
            gradient.load(0.003 * random.standard_t(4, gradient.shape.as_list()), session)
    return lambda: session.run(done)


def main(model: str, compressors: Sequence[str]) -> None:
    hvd.init()
    if hvd.size() < 2:
        raise UsageError("An exchange needs at least two ranks. Raise --np.")
    ways: Dict[str, Exchange] = {
        HOROVOD: lambda gradients: [hvd.allreduce(each) for each in gradients],
        **{name: _with_gradwire(name) for name in compressors or COMPRESSORS},
    }
    shapes = weight_shapes.of(resolve(JobFlags(model)))
    seconds = slowest_median_seconds({name: _step(shapes, way) for name, way in ways.items()}, 3, 5)
    dense_bytes = 4 * sum(int(np.prod(shape)) for shape in shapes.values())
    if hvd.rank() == 0:
        print_table(
            f"Exchanging {model}'s {len(shapes)} gradients ({dense_bytes / 1e6:.3g} MB) "
            f"on {hvd.size()} ranks",
            ["", "ms", "equivalent GB/s", "of Horovod's rate"],
            [
                [
                    name,
                    f"{1000 * each:.1f}",
                    f"{4 * (hvd.size() - 1) * dense_bytes / each / 1e9:.3g}",
                    f"{seconds[HOROVOD] / each:.2f}x",
                ]
                for name, each in seconds.items()
            ],
        )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
