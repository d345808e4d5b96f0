"""Measures reading, preprocessing, transfer and compute, on all ranks at once."""

import contextlib
import socket
import time
from typing import Any, Dict, List, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import DataError
from gradwire.pipelines.layout import Split
from gradwire.pipelines.source import ExampleSource
from gradwire.pipelines.transport.feed import default_block_bytes, uses_network
from gradwire.pipelines.transport.rounds import session_with_own_thread
from gradwire.pipelines.transport.rows import row_type
from gradwire.runtime import threads_per_rank
from gradwire.runtime.cores import cores_per_rank
from gradwire.runtime.placement import ALONE
from gradwire.runtime.thread_times import horovod_thread, working_seconds
from gradwire.tune.costs import Compute, Costs, Link, Rank
from gradwire.tune.trials import Workload, run_trial

_FEWEST_EXAMPLES = 8
_KEPT_EXAMPLES = 8
_LINK_BYTES = 4 << 20
_LINK_ROUNDS = 5


class _Repeated(ExampleSource):
    """A few examples that are already loaded, so that a step never waits for them."""

    def __init__(self, source: ExampleSource, examples: List[Dict[str, np.ndarray]]) -> None:
        self.signature, self._length, self._examples = source.signature, len(source), examples

    def __len__(self) -> int:
        return self._length

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        return self._examples[index % len(self._examples)]


def measure(workload: Workload, delivery: str, seconds: float) -> Costs:
    everyone = Group.of_all_ranks()
    horovod_thread()
    allgather_value(everyone, None)
    timings, examples = _time_loading(workload, everyone.rank, seconds / 2)
    threads = workload.options.threads or threads_per_rank()
    mine = socket.gethostname(), cores_per_rank(ALONE), [threads, *timings]
    hosts, cores, figures = zip(*allgather_value(everyone, mine))
    names = list(dict.fromkeys(hosts))
    return Costs(
        [Rank(names.index(host), *own) for host, own in zip(hosts, figures)],
        [cores[hosts.index(name)] for name in names],
        _measure_link(everyone, workload),
        _measure_compute(
            workload._replace(source=_Repeated(workload.source, examples)), delivery, seconds
        ),
        workload.order.batch_size,
        row_type(workload.source.signature).itemsize,
        workload.options.block_bytes or default_block_bytes(),
    )


def measure_step_alone(workload: Workload, split: Split, seconds: float) -> float:
    """A step of `split` without its exchange, and without what others would load for it."""
    everyone = Group.of_all_ranks()
    if split.compute_ranks < split.ranks:
        workload = workload._replace(
            source=_Repeated(workload.source, _time_loading(workload, everyone.rank, 0)[1])
        )
    # The members of an ensemble exchange nothing.
    apart = Split(split.compute_ranks, delivery="replicate")
    return run_trial(workload, apart, seconds, split.ranks - split.compute_ranks).step_seconds


def _time_loading(workload: Workload, rank: int, seconds: float) -> Tuple[List[float], List[Any]]:
    """Reads each example by itself first, so that what follows finds it in the page cache."""
    source, random = workload.source, np.random.RandomState(rank)
    examples: List[Dict[str, np.ndarray]] = []
    totals, count, failures = np.zeros(3), 0, 0
    while count <= _FEWEST_EXAMPLES or totals[1] < seconds:
        index = random.randint(len(source))
        try:
            cold, _ = _timed(source.read, index)
            warm, _ = _timed(source.read, index)
            cpu = time.thread_time()
            loading, example = _timed(source.load, index, count)
        except DataError:
            failures += 1
            if workload.options.on_skip is None or failures > 100 * (count + 1):
                raise
            continue
        if count:  # The first builds what the others reuse.
            totals += cold, loading + max(0, cold - warm), time.thread_time() - cpu
        examples, count = [*examples, example][:_KEPT_EXAMPLES], count + 1
    return (totals / (count - 1)).tolist(), examples


def _timed(function: Any, *arguments: Any) -> Tuple[float, Any]:
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def _measure_link(everyone: Group, workload: Workload) -> Link:
    if everyone.size == 1:
        return Link(np.inf, 0, 0, False)
    share = _LINK_BYTES // (everyone.size - 1)
    with tf.Graph().as_default(), contextlib.closing(session_with_own_thread()) as session:
        block = tf.placeholder(tf.uint8, [None])
        run = session.make_callable(everyone.allgather(block, "gradwire_link").op, [block])

        def time_rounds(size: int, rounds: int) -> Tuple[float, float]:
            values = np.ones(size, np.uint8)
            run(values)
            cpu = working_seconds()
            seconds = [_timed(run, values)[0] for _ in range(rounds)]
            return float(np.median(seconds)), (working_seconds() - cpu) / rounds

        latency, round_cpu = time_rounds(8, 6 * _LINK_ROUNDS)
        duration, _ = time_rounds(share, _LINK_ROUNDS)
    mine = max(duration - latency, duration / 4), latency, round_cpu
    duration, latency, round_cpu = np.max(allgather_value(everyone, mine), axis=0).tolist()
    # A real round has a vote beside its blocks, and a hand-over on either side.
    return Link(_LINK_BYTES / duration, latency, 3 * round_cpu, uses_network())


def _measure_compute(workload: Workload, delivery: str, seconds: float) -> Compute:
    ranks = Group.of_all_ranks().size
    trials = {
        count: run_trial(workload, Split(count, delivery=delivery), seconds, ranks - count)
        for count in sorted({1, (ranks + 1) // 2, ranks})
    }
    step_seconds = {count: trial.step_seconds for count, trial in trials.items()}
    whole = trials[ranks]
    return Compute(step_seconds, whole.step_cpu, whole.summed_bytes, whole.gathered_bytes)
