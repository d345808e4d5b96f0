"""Checks of constructor arguments."""

import math
import numbers
from typing import Any, Callable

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


def count(name: str, value: Any) -> int:
    return int(number(name, value, "a whole number, 1 or more", lambda x: x >= 1 and x == int(x)))
