"""Treats a gradient alike whether it is a tensor or `IndexedSlices`, the rows of a table."""

from typing import Callable, Iterable, List, Optional, Sequence, Union

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.errors import UsageError
from gradwire.graphs import HOST, has_gpu

Gradient = Union[tf.Tensor, tf.IndexedSlices]


def is_sparse(gradient: object) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def values_of(gradient: Gradient) -> tf.Tensor:
    return gradient.values if is_sparse(gradient) else gradient


def with_values(gradient: Gradient, values: tf.Tensor) -> Gradient:
    if is_sparse(gradient):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


def map_values(function: Callable[[tf.Tensor], tf.Tensor], gradient: Gradient) -> Gradient:
    return with_values(gradient, function(values_of(gradient)))


def widened(tensor: tf.Tensor) -> tf.Tensor:
    """Float16 cannot hold a large scale."""
    return tf.cast(tensor, tf.float32) if tensor.dtype.size < 4 else tensor


def times(gradient: Gradient, factor: Union[float, tf.Tensor]) -> Gradient:
    if not tf.is_tensor(factor) and factor == 1:
        return gradient
    if tf.is_tensor(factor):
        factor = tf.cast(factor, gradient.dtype.base_dtype)
    return map_values(lambda values: values * factor, gradient)


def parts_of(gradients: Sequence[Gradient]) -> List[tf.Tensor]:
    """The tensors that they consist of."""
    return list(tf.nest.flatten(list(gradients), expand_composites=True))


def from_parts(like: Sequence[bool], parts: Sequence[tf.Tensor]) -> List[Gradient]:
    """The reverse of `parts_of`. `like` holds, for each gradient, whether it is sparse."""
    rest = iter(parts)
    return [
        tf.IndexedSlices(next(rest), next(rest), next(rest)) if sparse else next(rest)
        for sparse in like
    ]


def checked(slices: tf.IndexedSlices, shape: Optional[tf.TensorShape] = None) -> tf.IndexedSlices:
    """With all three parts as tensors, and one axis of indices. `shape` is the table's."""
    if shape is not None and shape.is_fully_defined():
        dense_shape = tf.constant(shape.as_list(), getattr(slices.dense_shape, "dtype", tf.int64))
    elif slices.dense_shape is None:
        raise UsageError("IndexedSlices need a dense_shape to be compressed.")
    else:
        dense_shape = tf.convert_to_tensor(slices.dense_shape)
    values, indices = map(tf.convert_to_tensor, (slices.values, slices.indices))
    if indices.shape.rank != 1:
        indices = tf.reshape(indices, [-1])
        row = tf.cast(dense_shape[1:], tf.int32)
        values = tf.reshape(values, tf.concat([tf.shape(indices), row], 0))
    table = shape_of(tf.IndexedSlices(values, indices, dense_shape))
    values.set_shape(indices.shape.concatenate(table[1:]))
    return tf.IndexedSlices(values, indices, dense_shape)


def shape_of(gradient: Gradient) -> tf.TensorShape:
    """That of the whole table, as far as the graph knows it."""
    if not is_sparse(gradient):
        return gradient.shape
    known = tf.get_static_value(gradient.dense_shape)
    if known is not None:
        return tf.TensorShape(known)
    rows = gradient.values.shape[1:] if gradient.indices.shape.rank == 1 else None
    return tf.TensorShape([None]).concatenate(rows)


class _Merged(tf.IndexedSlices):
    def __init__(self, terms: tf.IndexedSlices) -> None:
        ids, places = tf.unique(terms.indices)
        # Constant ids would fix the number of rows, and the result could not enter a joint.
        count = tf.placeholder_with_default(tf.size(ids), [])
        sums = tf.unsorted_segment_sum(terms.values, places, count)
        super().__init__(sums, ids, terms.dense_shape)
        self.terms = terms


def merged(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    """Each row once."""
    return _Merged(slices)


def densify(gradient: Gradient, shape: Optional[tf.TensorShape] = None) -> tf.Tensor:
    """The whole table, with repeated rows added up."""
    if isinstance(gradient, _Merged):
        gradient = gradient.terms  # The same sums, so a step need not run the merging.
    if is_sparse(gradient):
        slices = checked(gradient, shape)
        dense = tf.unsorted_segment_sum(slices.values, slices.indices, slices.dense_shape[0])
        dense.set_shape(shape_of(slices))
    else:
        dense = tf.convert_to_tensor(gradient)
    dense.set_shape(shape)
    return dense


def rows_of(
    dense: tf.Tensor, like: tf.IndexedSlices, wanted: Union[bool, tf.Tensor] = False
) -> tf.IndexedSlices:
    """The rows that are not all zeros, and those that `wanted` is true for."""
    row_axes = tf.range(1, tf.rank(dense))
    ids = tf.where_v2(tf.reduce_any(tf.not_equal(dense, 0), row_axes) | wanted)[:, 0]
    return tf.IndexedSlices(
        tf.gather(dense, ids), tf.cast(ids, like.indices.dtype), like.dense_shape
    )


def all_finite(tensors: Iterable[tf.Tensor]) -> tf.Tensor:
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating]
    if floats and all(each.dtype.base_dtype == tf.float32 for each in floats) and not has_gpu():
        with tf.device(HOST):
            return cc_ops.load().gradwire_all_finite(floats)
    flags = [tf.reduce_all(tf.is_finite(tensor)) for tensor in floats]
    return tf.reduce_all(flags) if flags else tf.constant(True)
