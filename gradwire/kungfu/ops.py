"""KungFu's collective ops. Calls are matched between ranks by types, shapes and then order."""

from typing import List, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.collectives.buckets import in_buckets
from gradwire.collectives.group import Group, call_name
from gradwire.errors import UsageError
from gradwire.graphs import TensorLike
from gradwire.kungfu.cluster import start
from gradwire.optimizers.rules.monitors import noise_scale
from gradwire.sparse import densify

_GATHERED = {"min": tf.reduce_min, "max": tf.reduce_max, "prod": tf.reduce_prod}


def all_reduce(t: TensorLike, op: str = "sum") -> tf.Tensor:
    """The elementwise "sum", "min", "max" or "prod" over the ranks."""
    if op == "sum":
        return group_all_reduce([t])[0]
    if op not in _GATHERED:
        raise UsageError(f"op is {op!r}; it must be one of sum, {', '.join(_GATHERED)}.")
    start()
    tensor = densify(t)
    return _GATHERED[op](Group().allgather(tensor[None], _name(op, [tensor])), axis=0)


def group_all_reduce(ts: Sequence[Optional[TensorLike]]) -> List[Optional[tf.Tensor]]:
    """Each tensor's sum over the ranks. None stays None, and `IndexedSlices` become dense."""
    start()
    present = {place: densify(tensor) for place, tensor in enumerate(ts) if tensor is not None}
    name = _name("sum", list(present.values()))
    sums = in_buckets(Group().sum, {f"{name} {place}": each for place, each in present.items()})
    return [sums.get(f"{name} {place}") for place in range(len(ts))]


def broadcast(t: TensorLike) -> tf.Tensor:
    """The value of rank 0."""
    start()
    tensor = densify(t)
    return Group().broadcast(tensor, 0, _name("broadcast", [tensor]))


def barrier() -> tf.Operation:
    """An op that ends once every rank has begun it."""
    start()
    return tf.group(Group().sum(tf.constant(0), _name("barrier", [])))


def global_noise_scale(
    batch_small: TensorLike,
    batch_big: TensorLike,
    tensor: TensorLike,
    avg_tensor: TensorLike,
    alpha: float = 0.6,
) -> tf.Tensor:
    """The gradient noise scale, from one rank's gradient and the ranks' mean.

    Each run adds an observation to two moving averages, which keep `alpha` of their past. They are
    in a global variable, so build this before the initialiser.
    """
    alpha = arguments.share("alpha", alpha)
    return noise_scale(batch_small, batch_big, [densify(tensor)], [densify(avg_tensor)], alpha)


def _name(kind: str, tensors: Sequence[tf.Tensor]) -> str:
    return call_name(kind, *(f"{each.dtype.base_dtype} {each.shape}" for each in tensors))
