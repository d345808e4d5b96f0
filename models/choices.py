"""The check for an argument that names one of a few alternatives."""

from typing import Any, Iterable

from gradwire.errors import UsageError


def require_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise UsageError(f"{name} must be one of {', '.join(map(str, allowed))}; got {value!r}.")
