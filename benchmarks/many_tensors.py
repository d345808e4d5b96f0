"""What many small tensors cost through `DistributedOptimizer`, beside one of their total size."""

from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.benchmarks.codec import SIDE, communicator
from gradwire.benchmarks.timing import median_seconds, print_table, print_target
from gradwire.compression import registry

TENSORS = 200
SHAPE = (164, 128)


class _GivenGradients(tf.train.GradientDescentOptimizer):
    """Takes each variable for its own gradient, so that the exchange is all that runs."""

    def compute_gradients(self, loss: Any, var_list: Any) -> Any:
        return [(variable.value(), variable) for variable in var_list]


def _exchange(compressor: str, values: np.ndarray) -> Callable[[], Any]:
    with tf.Graph().as_default():
        variables = [tf.Variable(tf.zeros(each.shape)) for each in values]
        optimizer = hvd.DistributedOptimizer(_GivenGradients(1), grace=communicator(compressor))
        # One commit makes all the results, so reading an element of any runs everything.
        probe = optimizer.compute_gradients(None, variables)[0][0][0, 0]
        session = tf.Session(
            config=tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
        )
        feed = {variable.initializer.inputs[1]: each for variable, each in zip(variables, values)}
        session.run(tf.global_variables_initializer(), feed)
    run: Callable[[], Any] = session.make_callable(probe)
    return run


def main() -> None:
    values = 0.003 * np.random.RandomState(0).standard_t(4, (TENSORS, *SHAPE))
    rows, ratios = [], {}
    for name in registry.COMPRESSORS:
        ways = {"one": values.reshape(1, -1, SIDE // 2), "many": values}
        seconds = median_seconds({way: _exchange(name, each) for way, each in ways.items()}, 4, 5)
        ratios[name] = seconds["many"] / seconds["one"]
        rows.append(
            [name, *(f"{1000 * each:.2f}" for each in seconds.values()), f"{ratios[name]:.2f}x"]
        )
    print_table(
        f"{TENSORS} tensors of {SHAPE[0]}x{SHAPE[1]}, and one of their total size: one thread",
        ["", "one, ms", f"{TENSORS}, ms", "ratio"],
        rows,
    )
    worst = max(ratios, key=ratios.__getitem__)
    figure = f"at most {ratios[worst]:.2f}x, for {worst}"
    print_target("many tensors cost at most twice what one does", figure, ratios[worst] <= 2)


if __name__ == "__main__":
    main()
