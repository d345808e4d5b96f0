"""Measures reading, preprocessing, transfer and compute, on all ranks at once."""

import socket
import time
from typing import Any, Dict, List, Tuple

import numpy as np

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.compression.planning.probes import measure_link
from gradwire.errors import DataError
from gradwire.pipelines.layout import Split
from gradwire.pipelines.source import ExampleSource
from gradwire.pipelines.transport.feed import default_block_bytes, uses_network
from gradwire.pipelines.transport.rows import row_type
from gradwire.runtime import threads_per_rank
from gradwire.runtime.cores import cores_per_rank
from gradwire.runtime.placement import ALONE
from gradwire.runtime.thread_times import horovod_thread
from gradwire.tune.costs import ComputeTimings, Measurements, RankTimings
from gradwire.tune.trials import Workload, run_trial

_FEWEST_EXAMPLES = 8
_KEPT_EXAMPLES = 8


class _RepeatedSource(ExampleSource):
    """A few examples that are already loaded, so that a step never waits for them."""

    def __init__(self, source: ExampleSource, examples: List[Dict[str, np.ndarray]]) -> None:
        self.signature, self._length, self._examples = source.signature, len(source), examples

    def __len__(self) -> int:
        return self._length

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        return self._examples[index % len(self._examples)]


def measure(workload: Workload, delivery: str, seconds: float) -> Measurements:
    everyone = Group.of_all_ranks()
    horovod_thread()
    allgather_value(everyone, None)
    timings, examples = _time_loading(workload, everyone.rank, seconds / 2)
    threads = workload.options.threads or threads_per_rank()
    mine = socket.gethostname(), cores_per_rank(ALONE), [threads, *timings]
    hosts, cores, figures = zip(*allgather_value(everyone, mine))
    names = list(dict.fromkeys(hosts))
    loaded = workload._replace(source=_RepeatedSource(workload.source, examples))
    return Measurements(
        ranks=[RankTimings(names.index(host), *own) for host, own in zip(hosts, figures)],
        host_cores=[cores[hosts.index(name)] for name in names],
        link=measure_link(everyone),
        crosses_hosts=uses_network(),
        compute=_measure_compute(loaded, delivery, seconds),
        batch_size=workload.order.batch_size,
        row_bytes=row_type(workload.source.signature).itemsize,
        block_bytes=workload.options.block_bytes or default_block_bytes(),
    )


def measure_step_alone(workload: Workload, split: Split, seconds: float) -> float:
    """A step of `split` without its exchange, and without what others would load for it."""
    everyone = Group.of_all_ranks()
    if split.compute_ranks < split.ranks:
        workload = workload._replace(
            source=_RepeatedSource(workload.source, _time_loading(workload, everyone.rank, 0)[1])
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


def _measure_compute(workload: Workload, delivery: str, seconds: float) -> ComputeTimings:
    ranks = Group.of_all_ranks().size
    trials = {
        count: run_trial(workload, Split(count, delivery=delivery), seconds, ranks - count)
        for count in sorted({1, (ranks + 1) // 2, ranks})
    }
    step_seconds = {count: trial.step_seconds for count, trial in trials.items()}
    whole = trials[ranks]
    return ComputeTimings(step_seconds, whole.step_cpu, whole.summed_bytes, whole.gathered_bytes)
