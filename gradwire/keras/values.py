"""Collectives that run at once, and that do not grow the model's graph when they are repeated.

Those on values have a graph and a session of their own, so they also work in eager mode and once
the model's graph is finalised. All ranks must call them in the same order.
"""

import functools
from typing import Any, Callable, Dict, Hashable, Optional, Sequence, Tuple

import horovod.tensorflow as horovod
import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import collective_name
from gradwire.compression.communicators import Communicator
from gradwire.graphs import TensorLike, host_only
from gradwire.tensorflow import wrappers


class _Runner:
    """Builds each kind of collective once, on a placeholder."""

    def __init__(self) -> None:
        self._session = tf.Session(graph=tf.Graph(), config=host_only())
        self._built: Dict[Hashable, Tuple[tf.Tensor, tf.Tensor]] = {}

    def run(
        self,
        kind: Hashable,
        build: Callable[[tf.Tensor], tf.Tensor],
        value: np.ndarray,
        shape: Optional[Tuple[int, ...]] = None,
    ) -> np.ndarray:
        key = kind, value.dtype, shape
        if key not in self._built:
            scope = f"gradwire_value_{len(self._built)}"
            with self._session.graph.as_default(), tf.name_scope(scope):
                fed = tf.placeholder(value.dtype, shape)
                self._built[key] = fed, build(fed)
        fed, result = self._built[key]
        return self._session.run(result, {fed: value})


_runner = functools.lru_cache(maxsize=None)(_Runner)


def _as_array(value: TensorLike) -> np.ndarray:
    return np.asarray(tf.keras.backend.get_value(value) if tf.is_tensor(value) else value)


def allreduce(
    value: TensorLike,
    name: Optional[str] = None,
    average: Optional[bool] = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: Optional[int] = None,
    compression: type = horovod.Compression.none,
    *,
    grace: Optional[Communicator] = None,
) -> np.ndarray:
    """The mean or sum of a value over the ranks, as a NumPy value.

    With `grace`, values of one `name`, shape and type share their state.
    """
    array = _as_array(value)
    options: Dict[str, Any] = {
        "average": average,
        "prescale_factor": prescale_factor,
        "postscale_factor": postscale_factor,
        "op": op,
        "compression": compression,
    }
    shape = None
    if grace is not None:
        shape = array.shape
        options.update(grace=grace, name=f"{name or 'value'} {array.dtype} {shape}")
    build = functools.partial(wrappers.allreduce, **options)
    return _runner().run(tuple(options.items()), build, array, shape)


def allgather(value: TensorLike, name: Optional[str] = None) -> np.ndarray:
    """The ranks' values, joined along the first axis. A scalar counts as one element."""
    return _runner().run("allgather", horovod.allgather, np.atleast_1d(_as_array(value)))


def broadcast(value: TensorLike, root_rank: int, name: Optional[str] = None) -> np.ndarray:
    """The root rank's value. The others pass one of the same shape and type."""
    build = functools.partial(horovod.broadcast, root_rank=root_rank)
    return _runner().run(("broadcast", root_rank), build, _as_array(value))


def broadcast_variables(variables: Sequence[tf.Variable], root_rank: int) -> None:
    """Gives the variables the root rank's values. They are matched between ranks by position."""
    if tf.executing_eagerly():
        for variable in variables:
            variable.assign(broadcast(variable, root_rank))
        return
    # Named after what it sends, so that a second call finds it and the graph does not grow.
    name = collective_name(f"broadcast from {root_rank}", *(each.name for each in variables))
    try:
        op = tf.get_default_graph().get_operation_by_name(name)
    except KeyError:
        op = _broadcast_op(variables, root_rank, name)
    tf.keras.backend.get_session().run(op)


def _broadcast_op(variables: Sequence[tf.Variable], root_rank: int, name: str) -> tf.Operation:
    assignments = []
    for place, variable in enumerate(variables):
        with tf.name_scope("gradwire_broadcast"):
            key = collective_name(f"variable {place}")
            value = horovod.broadcast(variable, root_rank, key, ignore_name_scope=True)
            assignments.append(variable.assign(value))
    with tf.name_scope(None):
        return tf.group(assignments, name=name)


def broadcast_global_variables(root_rank: int) -> None:
    """Gives all global variables the root rank's values, in Keras's session."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "Eager mode has no global variables. Use callbacks.BroadcastGlobalVariablesCallback."
        )
    broadcast_variables(tf.global_variables(), root_rank)
