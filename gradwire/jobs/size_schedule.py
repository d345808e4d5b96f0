"""`--schedule`: how many ranks a job has from which step on."""

import re
from typing import List, Optional, Sequence

from gradwire.errors import UsageError

Stages = Sequence[Sequence[int]]
"""Pairs of a first step and a number of ranks, in the order of the steps."""

_STAGE = re.compile(r"([0-9]{1,9}) *@ *step *([0-9]{1,10})")
_KUNGFU_STAGE = re.compile(r"([0-9]{1,9}) *: *([0-9]{1,9})")


def parse(text: str) -> List[List[int]]:
    """Reads `4@step100,1@step200`."""
    parts = [part.strip() for part in text.lower().strip().rstrip(",").split(",")]
    _refuse_kungfu_syntax(parts)
    stages: List[List[int]] = []
    for part in parts:
        match = _STAGE.fullmatch(part)
        if match is None:
            raise UsageError(f"{part!r} is not like 4@step100, which is 4 ranks from step 100 on")
        ranks, step = map(int, match.groups())
        if ranks < 1:
            raise UsageError(f"{part!r} has no ranks")
        if stages and step <= stages[-1][0]:
            raise UsageError(f"{part!r} does not come after step {stages[-1][0]}")
        stages.append([step, ranks])
    return stages


def size_at(stages: Stages, step: int) -> Optional[int]:
    """None before the first stage."""
    return next((ranks for start, ranks in reversed(stages) if start <= step), None)


def _refuse_kungfu_syntax(parts: Sequence[str]) -> None:
    matches = [_KUNGFU_STAGE.fullmatch(part) for part in parts]
    pairs = [[int(number) for number in match.groups()] for match in matches if match]
    if len(pairs) == len(parts):
        raise UsageError(
            f"KungFu reads {','.join(parts)} in two ways. For size:steps, write "
            f"{_translate(pairs)}; for steps:size, {_translate([pair[::-1] for pair in pairs])}"
        )


def _translate(sizes_and_lengths: Stages) -> str:
    stages, start = [], 0
    for ranks, length in sizes_and_lengths:
        stages.append(f"{ranks}@step{start}")
        start += length
    return ",".join(stages)
