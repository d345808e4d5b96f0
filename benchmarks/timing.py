"""Times several things side by side, and prints the result."""

import statistics
import textwrap
import time
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence

from gradwire.report.numbers import aligned

_WARM_UP_CALLS = 3


def median_seconds(
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int,
    calls: int,
    before_turn: Optional[Callable[[], Any]] = None,
) -> Dict[str, float]:
    """Each contender's median call.

    They take turns of `calls` calls, so that a slow spell of the machine falls on all alike. The
    first call of a turn refills the caches and is not counted.
    """
    seconds: Dict[str, List[float]] = {name: [] for name in contenders}
    for run in contenders.values():
        for _ in range(_WARM_UP_CALLS):
            run()
    for _ in range(rounds):
        for name, run in contenders.items():
            if before_turn:
                before_turn()
            run()
            for _ in range(calls):
                started = time.perf_counter()
                run()
                seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in seconds.items()}


def slowest_median_seconds(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, calls: int
) -> Dict[str, float]:
    """`median_seconds` on all ranks. They start each turn together, and the slowest counts."""
    from gradwire.gathering import allgather_object

    by_rank = allgather_object(
        median_seconds(contenders, rounds, calls, before_turn=lambda: allgather_object(None))
    )
    return {name: max(rank[name] for rank in by_rank) for name in contenders}


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n\n{textwrap.indent(aligned([header, *rows]), '  ')}\n", flush=True)


def print_target(claim: str, figure: str, is_met: bool) -> None:
    print(f"  {'met' if is_met else 'MISSED':<6}  {claim}: {figure}", flush=True)
