"""The range checks of all arguments and settings. Each returns the value that it has passed."""

import contextlib
import math
import numbers
import operator
import re
from typing import Any, Callable, Iterable, List, Sequence, SupportsInt, Union, cast

from gradwire.errors import UsageError


def number(name: str, value: object, allowed: str, accepts: Callable[[float], bool]) -> float:
    """`value` as a float, if it is a finite number that `accepts` passes."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        given = cast(float, value)
        if math.isfinite(given) and accepts(given):
            return float(given)
    raise UsageError(f"{name} is {value!r}; it must be {allowed}.")


def ratio(name: str, value: object) -> float:
    return number(name, value, "a number above 0 and at most 1", lambda x: 0 < x <= 1)


def positive(name: str, value: object) -> float:
    return number(name, value, "a number above 0", lambda x: x > 0)


def within(name: str, value: object, least: float, most: float) -> float:
    return number(name, value, f"a number from {least:g} to {most:g}", lambda x: least <= x <= most)


def share(name: str, value: object) -> float:
    return within(name, value, 0, 1)


def decay(name: str, value: object) -> float:
    return number(name, value, "at least 0 and below 1", lambda x: 0 <= x < 1)


def whole(name: str, value: object, least: int, most: float = math.inf) -> int:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            value = operator.index(cast(int, value))  # Such as a `tf.Dimension`.
    allowed = f"{least} or more" if most == math.inf else f"from {least} to {most}"
    number(name, value, f"a whole number, {allowed}", lambda x: least <= x <= most and x == int(x))
    return int(cast(SupportsInt, value))


def count(name: str, value: object) -> int:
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


def require_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise UsageError(f"{name} must be one of {', '.join(map(str, allowed))}; got {value!r}.")
