"""Orders compressors by their predicted cost, each with the communicator that suits it best."""

from typing import List, NamedTuple, Optional, Sequence

from gradwire.compression.params import build
from gradwire.compression.planning.costs import Codec, Cost, Link, break_even, cost_of
from gradwire.errors import UsageError


class Ranked(NamedTuple):
    codec: Codec
    communicator: str
    cost: Cost
    break_even: Optional[float]
    """The bytes per second below which it beats dense; None if it never does."""


def rank(codecs: Sequence[Codec], link: Link, ranks: int) -> List[Ranked]:
    """Fastest first. The first of `codecs` is the dense one."""
    dense, ranked = cost_of(codecs[0], "allreduce", link, ranks), []
    for codec in codecs:
        costs = {way: cost_of(codec, way, link, ranks) for way in _communicators(codec)}
        best = min(costs, key=lambda way: costs[way].seconds)
        ranked.append(Ranked(codec, best, costs[best], break_even(costs[best], dense)))
    return sorted(ranked, key=lambda each: each.cost.seconds)


def _communicators(codec: Codec) -> List[str]:
    if codec.params["communicator"] == "allreduce":
        return ["allreduce"]
    try:
        build({**codec.params, "communicator": "alltoall"})
    except UsageError:
        return ["allgather"]
    return ["allgather", "alltoall"]
