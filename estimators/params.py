"""The values that a model's numeric parameters may take."""

import math
from typing import Any, Callable, Mapping, NamedTuple

from gradwire.errors import UsageError


class Range(NamedTuple):
    wording: str
    allows: Callable[[Any], bool]


def whole(lowest: int, highest: int, multiple: int = 1) -> Range:
    kind = "a whole number" if multiple == 1 else f"a multiple of {multiple}"
    return Range(
        f"{kind} from {lowest} to {highest}",
        lambda value: (
            isinstance(value, int) and lowest <= value <= highest and not value % multiple
        ),
    )


POSITIVE = Range("above 0", lambda value: value > 0)
NOT_NEGATIVE = Range("at least 0", lambda value: value >= 0)
BELOW_ONE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
SHARE = Range("above 0 and at most 1", lambda value: 0 < value <= 1)


def require_ranges(params: Mapping[str, Any], ranges: Mapping[str, Range]) -> None:
    for key, allowed in ranges.items():
        value = params[key]
        is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
        if not (is_number and -math.inf < value < math.inf and allowed.allows(value)):
            raise UsageError(f"{key} must be {allowed.wording}; got {value!r}.")
