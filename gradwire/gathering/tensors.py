"""Gathers tensors along any axis."""

from typing import Any

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group, call_name
from gradwire.errors import UsageError


def all_gather(tensors: Any, axis: int = 0, comm_options: object = None) -> Any:
    """The ranks' tensors, joined along `axis`, where their lengths may differ.

    Calls are matched between ranks by their order. The gradient is the sum over ranks of the
    upstream one, cut to this rank's part.

    Args:
        tensors: a tensor, or a nest of them.
        comm_options: is for `tf.distribute`, and has no effect.
    """
    if tf.distribute.has_strategy():
        raise UsageError("all_gather runs on Horovod's ranks, and not in a tf.distribute strategy.")
    return tf.nest.map_structure(
        lambda tensor: _gather(tf.convert_to_tensor(tensor), axis), tensors
    )


def _with_gradient_times(tensor: tf.Tensor, factor: int) -> tf.Tensor:
    scaled = tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: factor * upstream))
    return scaled(tensor)


def _gather(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    axes = tensor.shape.ndims
    if axes is None and axis != 0:
        raise UsageError(f"all_gather along axis {axis} needs to know how many axes {tensor} has.")
    if axes is not None and not -axes <= axis < axes:
        raise UsageError(f"all_gather: a tensor of shape {tensor.shape} has no axis {axis}.")
    if tensor.dtype == tf.string:
        raise UsageError("Horovod moves no string tensors. Fetch them, and use allgather_strings.")
    name, group = call_name("all_gather"), Group.of_compute_ranks()
    if tensor.dtype.is_floating:
        tensor = _with_gradient_times(tensor, group.size)  # Horovod's gradient is the mean.
    if not axes or axis % axes == 0:
        return group.allgather(tensor, name)
    swapped = list(range(axes))
    swapped[0], swapped[axis] = swapped[axis], 0
    return tf.transpose(group.allgather(tf.transpose(tensor, swapped), name), swapped)
