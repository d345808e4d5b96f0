"""Gathers Python values. They go through a graph of their own, so the caller's never grows."""

import pickle
from typing import Any, Callable, Dict, Iterable, List, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.graphs import host_only

MAX_BYTES = 2**31 - 1  # MPI counts in a C int.

_Gather = Callable[[np.ndarray], np.ndarray]
_gathers: Dict[Tuple[int, int], _Gather] = {}


def allgather_object(obj: Any) -> List[Any]:
    """Every rank's object, in rank order. An object that cannot be sent is an error on all."""
    try:
        content, fault = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), False
    except Exception as error:
        content, fault = repr(error).encode(), True
    gather = _gather_of(Group.of_compute_ranks())
    sizes, faults = (
        gather(np.array([len(content), fault], np.int64)).view(np.int64).reshape(-1, 2).T
    )
    if sizes.sum() > MAX_BYTES:
        raise UsageError(
            f"The ranks' values take {sizes.sum():,} bytes together, and one gather holds "
            f"{MAX_BYTES:,}. Gather them in parts."
        )
    parts = np.split(gather(np.frombuffer(content, np.uint8)), np.cumsum(sizes)[:-1])
    for rank in np.flatnonzero(faults):
        raise UsageError(
            f"Rank {rank}'s value cannot be pickled: {parts[rank].tobytes().decode()}."
        )
    return [pickle.loads(part) for part in parts]


def allgather_strings(strings: Iterable[Any]) -> List[Any]:
    """All ranks' `str` or `bytes`, as one list in rank order. A lone string is a list of one."""
    mine = [strings] if isinstance(strings, (str, bytes)) else list(strings)
    return [string for part in allgather_object(mine) for string in part]


def allgather_array(array: Any, axis: int = 0) -> np.ndarray:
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


def _gather_of(group: Group) -> _Gather:
    """Takes any array, and returns the bytes of all ranks' arrays."""
    if group.size == 1:
        return lambda values: values.view(np.uint8)
    key = group.process_set.process_set_id, group.size
    if key not in _gathers:
        with tf.Graph().as_default():
            mine = tf.placeholder(tf.uint8, [None])
            gathered = group.allgather(mine, "gradwire_gathering")
            session = tf.Session(config=host_only())
        _gathers[key] = lambda values: session.run(gathered, {mine: values.view(np.uint8)})
    return _gathers[key]
