"""Runs one collective for each bucket of tensors, in place of one for each tensor."""

import collections
from typing import Callable, DefaultDict, Dict, Iterator, List, Sequence, TypeVar

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import collective_name

_BUCKET_ELEMENTS = 1 << 22

T = TypeVar("T")
Collective = Callable[[tf.Tensor, str], tf.Tensor]
"""Takes a vector and the collective's name, and returns a vector of the same length."""


def in_buckets(collective: Collective, tensors: Dict[str, tf.Tensor]) -> Dict[str, tf.Tensor]:
    """Each tensor's result. The keys match the tensors between ranks, in whatever order."""
    results = {}
    earlier: List[tf.Tensor] = []
    for keys in _buckets(tensors):
        members = [tensors[key] for key in keys]
        # One at a time, or Horovod may fuse two sums and change the order of their additions.
        with tf.control_dependencies(earlier):
            joined = tf.concat([tf.reshape(member, [-1]) for member in members], 0)
        earlier = [collective(joined, collective_name(*keys))]
        parts = tf.split(earlier[0], tf.stack([tf.size(each) for each in members]), num=len(keys))
        for key, member, part in zip(keys, members, parts):
            results[key] = tf.reshape(part, tf.shape(member))
            results[key].set_shape(member.shape)
    return results


def _buckets(tensors: Dict[str, tf.Tensor]) -> Iterator[Sequence[str]]:
    by_type: DefaultDict[str, List[str]] = collections.defaultdict(list)
    for key in sorted(tensors):
        by_type[tensors[key].dtype.base_dtype.name].append(key)
    for keys in by_type.values():
        yield from fill_buckets(
            keys, lambda key: tensors[key].shape.num_elements() or 0, _BUCKET_ELEMENTS
        )


def fill_buckets(
    things: Sequence[T], size_of: Callable[[T], int], limit: int, negligible: float = -1
) -> Iterator[List[T]]:
    """Runs of `things` up to the size `limit`. What is at most `negligible` is never split off."""
    bucket: List[T] = []
    filled = 0
    for thing in things:
        size = size_of(thing)
        if bucket and filled + size > limit and min(filled, size) > negligible:
            yield bucket
            bucket, filled = [], 0
        bucket.append(thing)
        filled += size
    if bucket:
        yield bucket
