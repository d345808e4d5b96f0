"""What was measured, and the step time that follows from it for any split.

A step takes as long as the slowest of: the computation with its gradient exchange, the busiest
loader, the cores of the busiest rank or host, and the busiest rank's link.
"""

import math
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from gradwire.compression.planning.costs import Link, received_bytes
from gradwire.errors import UsageError
from gradwire.pipelines.layout import ARRANGEMENTS, Split, choose_split
from gradwire.pipelines.transport.feed import rows_per_block

MOST_RANKS = 1024

# A round of blocks keeps a core busy for about this long, and waits for the rest of its latency.
_ROUND_CPU_SECONDS = 0.0005


class RankTimings(NamedTuple):
    """One rank's place, and its seconds per example, measured while all ranks were loading."""

    host: int
    threads: int
    reading: float
    loading: float
    """Reading and preprocessing, on one thread."""
    loading_cpu: float


class ComputeTimings(NamedTuple):
    step_seconds: Dict[int, float]
    """By the number of compute ranks, with the exchange and with no wait for input."""
    step_cpu: float
    summed_bytes: float
    gathered_bytes: float
    """A rank's gradient payload, by the kind of collective. Alltoall moves what a sum does."""

    def received_bytes(self, shards: int) -> float:
        payloads = {"allreduce": self.summed_bytes, "allgather": self.gathered_bytes}
        return sum(received_bytes(*each, shards) for each in payloads.items())


class Measurements(NamedTuple):
    ranks: Sequence[RankTimings]
    host_cores: Sequence[int]
    link: Link
    crosses_hosts: bool
    compute: ComputeTimings
    batch_size: int
    row_bytes: int
    block_bytes: int


class Throughput(NamedTuple):
    examples_per_second: float
    limit: str


def all_splits(ranks: int, delivery: str) -> List[Split]:
    """`local` comes first."""
    if not 1 <= ranks <= MOST_RANKS:
        raise UsageError(f"The tuner covers 1 to {MOST_RANKS:,} ranks, got {ranks}.")
    return [choose_split(ranks, "local", delivery=delivery)] + [
        Split(ranks, arrangement, preprocessors, also_compute, delivery)
        for arrangement in (reversed(ARRANGEMENTS[1:]) if ranks > 1 else ())
        for preprocessors in range(1, ranks + 1)
        for also_compute in (False, True)
        if also_compute or preprocessors < ranks
    ]


def predict(costs: Measurements, split: Split) -> Throughput:
    """Counts the examples that all compute ranks together train on."""
    computes = np.arange(split.ranks) < split.compute_ranks
    loaded = _examples_loaded(costs, split)
    moved, rounds = _bytes_moved(costs, split)
    link, ranks = costs.link, costs.ranks
    image_seconds = moved / link.bytes_per_second
    gradient_seconds = costs.compute.received_bytes(split.shards) / link.bytes_per_second
    round_seconds = link.latency * math.log2(split.ranks)

    loading_cpu = loaded * [rank.loading_cpu for rank in ranks]
    cpu = (
        computes * costs.compute.step_cpu
        + loading_cpu
        + rounds * min(round_seconds, _ROUND_CPU_SECONDS)
    )
    if not costs.crosses_hosts:
        cpu = cpu + image_seconds  # Shared memory is a copy by the ranks' own cores.
    hosts, host_cores = np.array([rank.host for rank in ranks]), np.array(costs.host_cores)
    # A busy rank gets little of its neighbours' cores, on which their Horovod threads spin.
    own_cores = np.maximum((host_cores / np.bincount(hosts))[hosts], [one.threads for one in ranks])
    # On average a gradient finds half of a round in front of it, for as long as rounds are moving.
    hold_up = image_seconds.max() / max(1, rounds) / 2 if split.shards > 1 else 0
    seconds = {
        "compute": _compute_seconds(costs, split.compute_ranks) + hold_up,
        "preprocessing": (loaded * [rank.loading / rank.threads for rank in ranks]).max(),
        "cores": max((np.bincount(hosts, cpu) / host_cores).max(), (cpu / own_cores).max()),
        "link": (image_seconds + computes * gradient_seconds).max() + rounds * round_seconds,
    }
    limit = max(seconds, key=seconds.__getitem__)
    rate = split.compute_ranks * costs.batch_size / float(seconds[limit])
    if limit == "cores":
        is_input = cpu.sum() > 2 * split.compute_ranks * costs.compute.step_cpu
        limit = "preprocessing" if is_input else "compute"
    return Throughput(rate, limit)


def planned_for(
    costs: Measurements, ranks: int, link_bytes_per_second: Optional[float]
) -> Measurements:
    """The costs on as many hosts like the first as `ranks` need, if each has such a link."""
    first = [rank for rank in costs.ranks if rank.host == 0]
    hosts = math.ceil(ranks / len(first))
    link = costs.link
    if link_bytes_per_second is not None:
        link = link._replace(bytes_per_second=link_bytes_per_second / len(first))
    # What the exchange took over the measured link gives way to what it takes over the planned one.
    measured, compute = max(costs.compute.step_seconds), costs.compute
    exchange = compute.received_bytes(measured) / costs.link.bytes_per_second
    alone = max(compute.step_seconds[measured] - exchange, compute.step_seconds[1])
    step_seconds = {
        count: alone + compute.received_bytes(count) / link.bytes_per_second
        for count in range(1, ranks + 1)
    }
    return costs._replace(
        ranks=[first[rank % len(first)]._replace(host=rank // len(first)) for rank in range(ranks)],
        host_cores=[costs.host_cores[0]] * hosts,
        link=link,
        crosses_hosts=costs.crosses_hosts or link_bytes_per_second is not None,
        compute=compute._replace(step_seconds=step_seconds),
    )


def _compute_seconds(costs: Measurements, compute_ranks: int) -> float:
    counts, seconds = zip(*sorted(costs.compute.step_seconds.items()))
    return float(np.interp(compute_ranks, counts, seconds))


def _examples_loaded(costs: Measurements, split: Split) -> np.ndarray:
    """How many examples each rank loads in one step."""
    if not split.preprocessors:
        return np.full(split.ranks, float(costs.batch_size))
    share = costs.batch_size * split.shards / split.preprocessors
    return share * (np.arange(split.ranks) >= split.first_preprocessor)


def _bytes_moved(costs: Measurements, split: Split) -> Tuple[np.ndarray, float]:
    """What each rank sends or receives in one step, whichever is more; and the step's rounds."""
    if not split.preprocessors:
        return np.zeros(split.ranks), 0
    examples = costs.batch_size * split.shards
    rows = rows_per_block(split, costs.batch_size, costs.row_bytes, costs.block_bytes)
    loaded = _examples_loaded(costs, split)
    computes = np.arange(split.ranks) < split.compute_ranks
    moved: List[np.ndarray] = [examples - loaded]
    if split.arrangement == "scatter" and not split.is_ensemble:
        kept = computes * loaded / split.shards
        moved = [computes * costs.batch_size - kept, loaded - kept]
    elif split.arrangement == "single_bcast":
        # The middle man takes in the other blocks, and then passes all of them on.
        moved[0][split.first_preprocessor] += examples * (split.first_preprocessor > 0)
    else:
        moved.append(loaded)
    return np.max(moved, axis=0) * costs.row_bytes, examples / (rows * split.preprocessors)
