"""How fast the other ranks step when one is five times slower: pair averaging and synchronous SGD.

Run on three ranks as `-m gradwire.benchmarks.averaging_straggler [ROUNDS]`.

The slow rank does not sleep: it computes its gradient five times in each step. A sleeping rank
would hand its core to the others, and where ranks outnumber cores they would speed up. For the same
reason an asynchronous rank that has taken its steps goes on stepping until all have. So all ranks
want a core throughout every turn, with and without the slow one.
"""

import statistics
import sys
import time
from typing import Any, Callable, Dict, List, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import kungfu
from gradwire.benchmarks.mnist_quality import network
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.errors import UsageError
from gradwire.graphs import session_config
from gradwire.pipelines.io.mnist import CLASSES, SIDE

SLOWDOWN = 5
LEAST_SHARE = 0.8
ROUNDS = 7

_BATCH_SIZE = 64
_STEPS_PER_TURN = 30
_PAIR, _SGD = "pair averaging", "synchronous SGD"


class _Contender:
    def __init__(self, distribute: Callable[[Any], Any], is_asynchronous: bool) -> None:
        self._is_asynchronous = is_asynchronous
        random = np.random.RandomState(kungfu.current_rank())
        with tf.Graph().as_default():
            images = tf.Variable(random.randint(0, 256, [_BATCH_SIZE, SIDE, SIDE]), trainable=False)
            labels = random.randint(0, CLASSES, _BATCH_SIZE)
            loss = tf.losses.sparse_softmax_cross_entropy(labels, network(images))
            optimizer = distribute(tf.train.GradientDescentOptimizer(0.01))
            pairs = optimizer.compute_gradients(loss)
            self._gradients = [gradient for gradient, _ in pairs]
            self._train = optimizer.apply_gradients(pairs)
            self._session = tf.Session(config=session_config())
            self._session.run(tf.global_variables_initializer())
            self._session.run(optimizer.distributed_initializer())
        self._step(SLOWDOWN)

    def turn(self, comm: Any, has_straggler: bool) -> List[float]:
        """Each rank's steps a second. The last rank is the straggler."""
        is_last = comm.rank == comm.size - 1
        passes = SLOWDOWN if has_straggler and is_last else 1
        steps = _STEPS_PER_TURN // passes if self._is_asynchronous else _STEPS_PER_TURN
        comm.barrier()
        started = time.perf_counter()
        for _ in range(steps):
            self._step(passes)
        rate = steps / (time.perf_counter() - started)
        all_done = comm.Ibarrier()
        while not all_done.Test():
            if self._is_asynchronous:
                self._step(passes)
        return list(comm.allgather(rate))

    def _step(self, passes: int) -> None:
        for _ in range(passes - 1):
            self._session.run(self._gradients)
        self._session.run(self._train)


def report(turns: Dict[Tuple[str, bool], List[List[float]]], ranks: int) -> None:
    rows, shares = [], {}
    for name in (_PAIR, _SGD):
        even, uneven = (
            statistics.median(statistics.mean(rates[:-1]) for rates in turns[name, has_straggler])
            for has_straggler in (False, True)
        )
        slow = statistics.median(rates[-1] for rates in turns[name, True])
        shares[name] = uneven / even
        rows.append([name, f"{even:.1f}", f"{uneven:.1f}", f"{shares[name]:.0%}", f"{slow:.1f}"])
    print_table(
        f"Steps a second of {ranks - 1} ranks, beside one that computes {SLOWDOWN} times as much",
        ["", "no slow rank", "one slow rank", "kept", "the slow rank"],
        rows,
    )
    print_target(
        f"under pair averaging the others keep {LEAST_SHARE:.0%} of their rate",
        f"{shares[_PAIR]:.0%}",
        shares[_PAIR] >= LEAST_SHARE,
    )


def main(rounds: int = ROUNDS) -> None:
    if kungfu.current_cluster_size() < 2:
        raise UsageError("A slow rank needs others to hold up. Use --np 3.")
    from mpi4py import MPI  # After Horovod, which starts MPI.

    contenders = {
        _PAIR: _Contender(kungfu.PairAveragingOptimizer, is_asynchronous=True),
        _SGD: _Contender(kungfu.SynchronousSGDOptimizer, is_asynchronous=False),
    }
    turns: Dict[Tuple[str, bool], List[List[float]]] = {}
    for _ in range(rounds):
        for name, contender in contenders.items():
            for has_straggler in (False, True):
                rates = contender.turn(MPI.COMM_WORLD, has_straggler)
                turns.setdefault((name, has_straggler), []).append(rates)
    if kungfu.current_rank() == 0:
        report(turns, kungfu.current_cluster_size())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
