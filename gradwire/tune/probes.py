"""Measures reading, preprocessing, transfer and compute, on all ranks at once."""

import itertools
import socket
import time
from typing import Any, Iterator, List

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.compression.planning.probes import measure_link
from gradwire.errors import DataError
from gradwire.pipelines.layout import Split
from gradwire.pipelines.transport.feed import default_block_bytes, uses_network
from gradwire.pipelines.transport.stream import Batch, Block, Input, Route, Stopped
from gradwire.runtime.cores import cores_per_rank
from gradwire.runtime.placement import ALONE
from gradwire.runtime.thread_times import horovod_thread, working_seconds
from gradwire.tune.costs import ComputeTimings, Measurements, RankTimings
from gradwire.tune.trials import Workload, run_trial

_FEWEST_BATCHES = 3


class _Repeated(Input):
    """A few batches that are already loaded, so that a step never waits for them."""

    def __init__(self, input: Input) -> None:
        self._input, self.dtypes = input, input.dtypes
        self._batches = list(itertools.islice(input.all_batches(), _FEWEST_BATCHES))

    def batches(self, position: int, route: Route, rank: int, stopped: Stopped) -> Iterator[Batch]:
        return itertools.cycle(self._batches)

    def shaped(self, arrays: List[tf.Tensor]) -> Any:
        return self._input.shaped(arrays)

    def finish(self, batch: Any) -> Any:
        return self._input.finish(batch)


def measure(workload: Workload, delivery: str, seconds: float) -> Measurements:
    everyone = Group.of_all_ranks()
    horovod_thread()
    split = Split(everyone.size if delivery == "shard" else 1)
    with tf.Graph().as_default():
        input = workload.open_input(split)
    allgather_value(everyone, None)
    *timings, size = (_time_loading(input, seconds / 2) / workload.batch_size).tolist()
    mine = socket.gethostname(), cores_per_rank(ALONE), [input.threads, *timings], size
    hosts, cores, figures, sizes = zip(*allgather_value(everyone, mine))
    names = list(dict.fromkeys(hosts))
    return Measurements(
        ranks=[RankTimings(names.index(host), *own) for host, own in zip(hosts, figures)],
        host_cores=[cores[hosts.index(name)] for name in names],
        link=measure_link(everyone),
        crosses_hosts=uses_network(),
        compute=_measure_compute(_already_loaded(workload), delivery, seconds),
        batch_size=workload.batch_size,
        row_bytes=sizes[0],
        block_bytes=workload.options.block_bytes or default_block_bytes(),
        route=input.route(split),
    )


def measure_step_alone(workload: Workload, split: Split, seconds: float) -> float:
    """A step of `split` without its exchange, and without what others would load for it."""
    if split.compute_ranks < split.ranks:
        workload = _already_loaded(workload)
    # The members of an ensemble exchange nothing.
    apart = Split(split.compute_ranks, delivery="replicate")
    return run_trial(workload, apart, seconds, split.ranks - split.compute_ranks).step_seconds


def _already_loaded(workload: Workload) -> Workload:
    return workload._replace(open_input=lambda split: _Repeated(workload.open_input(Split(1))))


def _time_loading(input: Input, seconds: float) -> np.ndarray:
    """A batch's seconds of reading, of all loading and of the CPU, on one thread; and its bytes."""
    stream, totals = input.stream(0, Route(Split(1)), 0, lambda: False), np.zeros(4)

    def blocks() -> Iterator[Block]:
        for number in itertools.count():
            started = time.perf_counter()
            raw = stream.read(number)
            totals[0] += time.perf_counter() - started
            if raw is None:
                return
            block = stream.make(number, raw)
            totals[3] += sum(map(_bytes_in, block.arrays))
            yield block

    for count, _ in enumerate(stream.batches(blocks())):
        if count == 0:  # The first builds what the others reuse.
            totals[:], started, cpu = 0, time.perf_counter(), working_seconds()
        totals[1:3] = time.perf_counter() - started, working_seconds() - cpu
        if count >= _FEWEST_BATCHES and totals[1] >= seconds:
            return totals / count
    raise DataError("The data has too few batches to be timed.")


def _bytes_in(array: np.ndarray) -> int:
    return int(sum(map(len, array.flat)) if array.dtype == object else array.nbytes)


def _measure_compute(workload: Workload, delivery: str, seconds: float) -> ComputeTimings:
    ranks = Group.of_all_ranks().size
    trials = {
        count: run_trial(workload, Split(count, delivery=delivery), seconds, ranks - count)
        for count in sorted({1, (ranks + 1) // 2, ranks})
    }
    step_seconds = {count: trial.step_seconds for count, trial in trials.items()}
    whole = trials[ranks]
    return ComputeTimings(step_seconds, whole.step_cpu, whole.summed_bytes, whole.gathered_bytes)
