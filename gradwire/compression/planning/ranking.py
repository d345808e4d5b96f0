"""Orders compressors by their predicted cost, each with the communicator that suits it best."""

import math
from typing import List, NamedTuple, Optional, Sequence

from gradwire.compression.params import build
from gradwire.compression.planning.costs import CodecCost, ExchangeCost, Link, break_even, cost_of
from gradwire.errors import UsageError


class RankedCodec(NamedTuple):
    codec: CodecCost
    communicator: str
    cost: ExchangeCost
    break_even: Optional[float]
    """The bytes per second below which it beats dense; None if it never does."""


def rank(
    codecs: Sequence[CodecCost], link: Link, ranks: int, ranks_per_host: int = 1, every: int = 1
) -> List[RankedCodec]:
    """Fastest first. The first of `codecs` is the dense one, which is exchanged in each step.

    The others are once in `every` steps, and their cost is that of a mean step.
    """
    dense, ranked = cost_of(codecs[0], "allreduce", link, ranks), []
    for codec in codecs:
        costs = {way: cost_of(codec, way, link, ranks) for way in _communicators(codec)}
        if 1 < ranks_per_host < ranks:
            between = cost_of(codec, next(iter(costs)), link, math.ceil(ranks / ranks_per_host))
            # The mean within a host, and passing the payloads on, each take a collective.
            waited = between.latency_seconds + 2 * link.latency
            costs["hierarchical"] = between._replace(latency_seconds=waited)
        if codec is codecs[0]:
            costs = {"allreduce": dense}
        else:
            costs = {way: ExchangeCost(*(part / every for part in costs[way])) for way in costs}
        best = min(costs, key=lambda way: costs[way].seconds)
        ranked.append(RankedCodec(codec, best, costs[best], break_even(costs[best], dense)))
    return sorted(ranked, key=lambda each: each.cost.seconds)


def _communicators(codec: CodecCost) -> List[str]:
    if codec.params["communicator"] == "allreduce":
        return ["allreduce"]
    try:
        build({**codec.params, "communicator": "alltoall"})
    except UsageError:
        return ["allgather"]
    return ["allgather", "alltoall"]
