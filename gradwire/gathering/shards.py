"""Shares examples out among the ranks, each once and with no padding, and brings results back."""

from typing import Callable, List, Sequence, TypeVar, cast

from gradwire import arguments
from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.gathering.values import allgather_object

Items = TypeVar("Items", bound=Sequence[object])
T = TypeVar("T")


def shard(items: Items) -> Items:
    """This rank's items: item k belongs to rank k mod n. A rank may get none."""
    group = Group.of_compute_ranks()
    return cast(Items, items[group.rank :: group.size])


def unshard(results: Sequence[T]) -> List[T]:
    """Takes one result for each item of `shard`, and returns all results in the items' order."""
    by_rank = allgather_object(list(results))
    size, counts = len(by_rank), [len(part) for part in by_rank]
    if counts != [len(range(rank, sum(counts), size)) for rank in range(size)]:
        raise UsageError(
            f"The ranks have {counts} results, which is not one for each item of a shard."
        )
    return [by_rank[index % size][index // size] for index in range(sum(counts))]


def map_sharded(
    function: Callable[[Items], Sequence[T]], items: Items, batch_size: int = 1
) -> List[T]:
    """One result for each item, in order, from a function of a batch of items.

    Whole batches are shared out. So they are the same at any rank count, and the results are too,
    to the last bit, even where the arithmetic depends on what else is in a batch.
    """
    batch_size = arguments.count("batch_size", batch_size)
    mine = []
    for start in shard(range(0, len(items), batch_size)):
        batch = cast(Items, items[start : start + batch_size])
        mine.append(list(function(batch)))
        if len(mine[-1]) != len(batch):
            raise UsageError(f"The function gave {len(mine[-1])} results for {len(batch)} items.")
    return [result for batch in unshard(mine) for result in batch]
