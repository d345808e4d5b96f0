"""Gathers Python values. They go through a graph of their own, so the caller's never grows."""

from typing import AnyStr, Iterable, List, TypeVar, Union

import numpy as np

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import UsageError
from gradwire.graphs import ArrayLike

T = TypeVar("T")


def allgather_object(obj: T) -> List[T]:
    """Every rank's object, in rank order. An object that cannot be sent is an error on all."""
    return allgather_value(Group.of_compute_ranks(), obj)


def allgather_strings(strings: Union[AnyStr, Iterable[AnyStr]]) -> List[AnyStr]:
    """All ranks' `str` or `bytes`, as one list in rank order. A lone string is a list of one."""
    mine = [strings] if isinstance(strings, (str, bytes)) else list(strings)
    return [string for part in allgather_object(mine) for string in part]


def allgather_array(array: ArrayLike, axis: int = 0) -> np.ndarray:
    """The ranks' arrays, joined along `axis`, where their lengths may differ.

    A rank that has nothing may pass `[]`, whatever the others' shape and type.
    """
    parts = allgather_object(np.atleast_1d(array))
    filled = [part for part in parts if part.size] or [max(parts, key=np.ndim)]
    try:
        return np.concatenate(filled, axis)
    except ValueError:
        shapes = ", ".join(str(part.shape) for part in parts)
        raise UsageError(
            f"The ranks' arrays cannot be joined along axis {axis}: {shapes}."
        ) from None
