"""The range checks of all arguments and settings. Each returns the value that it has passed."""

import math
import numbers
import re
from typing import Any, Callable, List, Sequence, Union

from gradwire.errors import UsageError


def number(name: str, value: Any, allowed: str, accepts: Callable[[float], bool]) -> float:
    """`value` as a float, if it is a finite number that `accepts` passes."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and accepts(value)):
        raise UsageError(f"{name} is {value!r}; it must be {allowed}.")
    return float(value)


def ratio(name: str, value: Any) -> float:
    return number(name, value, "a number above 0 and at most 1", lambda x: 0 < x <= 1)


def positive(name: str, value: Any) -> float:
    return number(name, value, "a number above 0", lambda x: x > 0)


def within(name: str, value: Any, least: float, most: float) -> float:
    return number(name, value, f"a number from {least:g} to {most:g}", lambda x: least <= x <= most)


def share(name: str, value: Any) -> float:
    return within(name, value, 0, 1)


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
    number(name, value, f"a whole number, {allowed}", lambda x: least <= x <= most and x == int(x))
    return int(value)


def count(name: str, value: Any) -> int:
    return whole(name, value, 1)


def patterns(name: str, value: Union[str, Sequence[str]]) -> List[str]:
    """One regular expression or several, without empty ones."""
    found = [pattern for pattern in ([value] if isinstance(value, str) else value) if pattern]
    for pattern in found:
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise UsageError(f"{name} has {pattern!r}, no regular expression: {error}.") from None
    return found
