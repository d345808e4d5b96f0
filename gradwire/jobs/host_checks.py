"""What `doctor` finds out about a job's hosts: whether they agree, and how fast the links are."""

import socket
import statistics
import time
from typing import Any, Dict, List, Mapping, Tuple

from gradwire.errors import SetupError

_ROUND_TRIPS = 30
_FIRST_BYTES = 1 << 16
_MOST_BYTES = 1 << 26
_LONG_ENOUGH_SECONDS = 0.25


def describe_hosts(mpi: Any, versions: Mapping[str, str], own: str) -> List[Tuple[str, str]]:
    """Called on all ranks. Gives rank 0 the rows to print, which are none for a single host.

    Args:
        mpi: mpi4py's module, with MPI running.
        versions: what must be the same on all hosts.
        own: what may differ, in words.
    """
    world = mpi.COMM_WORLD
    local = world.Split_type(mpi.COMM_TYPE_SHARED)
    leaders = world.Split(0 if local.rank == 0 else mpi.UNDEFINED, world.rank)
    if local.rank != 0 or leaders.size == 1:
        return []
    hosts = leaders.allgather((socket.gethostname(), local.size, own, versions))
    require_agreement([(name, theirs) for name, _, _, theirs in hosts])
    rows = [("host", f"{name}: {ranks} rank(s), {rest}") for name, ranks, rest, _ in hosts]
    for other in range(1, leaders.size):
        if leaders.rank in (0, other):
            rows.append(("link", f"{hosts[0][0]} to {hosts[other][0]}: {_link(leaders, other)}"))
    return [*rows, ("versions", f"agree on {len(hosts)} hosts")]


def describe_transport(in_use: List[str], infiniband: List[str], has_hosts: bool) -> str:
    """Takes what `open_mpi` has found, and whether the job has several hosts."""
    if not in_use:
        return "not known for this MPI"
    if not (has_hosts and infiniband and set(in_use) <= {"TCP", "shared memory"}):
        return " and ".join(in_use)
    return (
        f"{' and '.join(in_use)}. Warning: InfiniBand ({', '.join(infiniband)}) is up, but MPI "
        "does not use it directly. Leave --interface out, and set OMPI_MCA_pml=ucx to see why."
    )


def require_agreement(hosts: List[Tuple[str, Dict[str, str]]]) -> None:
    (first, expected), *others = hosts
    differences = [
        f"{part} is {expected[part]} on {first} but {versions[part]} on {name}"
        for name, versions in others
        for part in expected
        if versions[part] != expected[part]
    ]
    if differences:
        raise SetupError(f"The hosts' stacks differ: {'; '.join(differences)}.")


def _link(leaders: Any, other: int) -> str:
    trip = statistics.median(_send(leaders, 0, other, 1) for _ in range(_ROUND_TRIPS))
    out, back = _megabits(leaders, 0, other), _megabits(leaders, other, 0)
    return f"round trip {trip * 1e3:.2f} ms, {out:.1f} Mb/s out, {back:.1f} Mb/s back"


def _megabits(leaders: Any, source: int, target: int) -> float:
    """Doubles the message until it takes long enough, so that a slow link is not kept busy."""
    size = _FIRST_BYTES
    while True:
        seconds = _send(leaders, source, target, size)
        if seconds >= _LONG_ENOUGH_SECONDS or size >= _MOST_BYTES:
            return size * 8 / seconds / 1e6
        size *= 2


def _send(leaders: Any, source: int, target: int, size: int) -> float:
    """The seconds until the source has its receipt. Both ends get the same figure."""
    message, receipt = bytearray(size), bytearray(1)
    if leaders.rank == target:
        leaders.Send(receipt, source)
        leaders.Recv(message, source)
        leaders.Send(receipt, source)
        return float(leaders.recv(source=source))
    leaders.Recv(receipt, target)  # The target is ready.
    started = time.perf_counter()
    leaders.Send(message, target)
    leaders.Recv(receipt, target)
    seconds = time.perf_counter() - started
    leaders.send(seconds, target)
    return seconds
