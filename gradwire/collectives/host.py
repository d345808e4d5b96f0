"""Collectives on Python values. They have graphs of their own, so the caller's may be finalised."""

import functools
import io
import pickle
import threading
from concurrent.futures import Future
from typing import Any, Callable, Dict, List, Sequence, Tuple, TypeVar

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives import mailbox
from gradwire.collectives.buckets import fill_buckets
from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.graphs import host_only

MAX_BYTES = 2**31 - 1  # MPI counts in a C int.
_MEAN_ELEMENTS, _BUCKET_BYTES = 1 << 24, 1 << 26

T = TypeVar("T")


def session_with_own_thread() -> tf.Session:
    """On the default graph. The process's threads may all be held by ops that wait for it."""
    config = host_only(use_per_session_threads=True, inter_op_parallelism_threads=1)
    return tf.Session(config=config)


def on_vectors(collective: Callable[..., tf.Tensor], *dtypes: tf.DType) -> Callable[..., Any]:
    """Builds `collective` once, as a function of NumPy vectors of these types."""
    with tf.Graph().as_default():
        inputs = [tf.placeholder(dtype, [None]) for dtype in dtypes]
        result, session = collective(*inputs), session_with_own_thread()
    return lambda *vectors: session.run(result, dict(zip(inputs, vectors)))


class HostChannel:
    """What `allgather_value` keeps for each group and name."""

    def __init__(self, group: Group, name: str) -> None:
        self._size, self._members = group.size, group.members
        self._mailbox = mailbox.current()
        self._name = mailbox.name_among(self._members, name)
        if group.size > 1 and self._mailbox is None:
            self._gather = on_vectors(lambda mine: group.allgather(mine, name), tf.uint8)

    def allgather(self, value: T) -> List[T]:
        try:
            content, fault = pickle.dumps(value, pickle.HIGHEST_PROTOCOL), None
        except Exception as error:
            content, fault = b"", repr(error)
        fits = len(content) * self._size <= MAX_BYTES // 2
        mine = len(content), fault, content if fits else None
        sizes, faults, contents = zip(*self._gather_pickles(pickle.dumps(mine)))
        if sum(sizes) > MAX_BYTES:
            raise UsageError(
                f"The ranks' values take {sum(sizes):,} bytes together, and one gather holds "
                f"{MAX_BYTES:,}. Gather them in parts."
            )
        for rank, fault in enumerate(faults):
            if fault:
                raise UsageError(f"Rank {rank}'s value cannot be pickled: {fault}.")
        if None in contents:  # Large values travel once the ranks know that all of theirs fit.
            return self._gather_pickles(content)
        return list(map(pickle.loads, contents))

    def _gather_pickles(self, mine: bytes) -> List[Any]:
        if self._mailbox and self._size > 1:
            theirs = self._mailbox.exchange(self._name, dict.fromkeys(self._members, mine))
            return list(map(pickle.loads, theirs))
        stream = io.BytesIO(self._gather(np.frombuffer(mine, np.uint8)) if self._size > 1 else mine)
        return [pickle.load(stream) for _ in range(self._size)]


_channels: Dict[Tuple[object, ...], HostChannel] = {}


def allgather_value(group: Group, value: T, name: str = "gradwire_gathering") -> List[T]:
    """Every rank's value, in rank order. One that cannot be pickled is an error on all ranks.

    All ranks call it in one order. Threads that may call it at the same time need different names.
    """
    key = mailbox.current(), group.process_set.process_set_id, *group.members, name
    if key not in _channels:
        _channels[key] = HostChannel(group, name)
    return _channels[key].allgather(value)


def in_the_background(action: Callable[[], T]) -> "Future[T]":
    """For one that waits for other ranks. A pool's thread would keep a failed rank from exiting."""
    future: "Future[T]" = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def broadcast_arrays(group: Group, arrays: Sequence[np.ndarray]) -> List[np.ndarray]:
    """The first rank's. The others give arrays of the same shapes and types."""
    results = list(arrays)
    texts = [place for place, each in enumerate(arrays) if each.dtype == object]
    for place in texts:
        results[place] = allgather_value(group, arrays[place])[0]
    places = [place for place in range(len(arrays)) if place not in texts]
    if not places or group.size == 1:
        return results
    root = group.members[0]
    send = on_vectors(lambda flat: group.broadcast(flat, root, "gradwire_first"), tf.uint8)
    for bucket in fill_buckets(places, lambda place: arrays[place].nbytes, _BUCKET_BYTES):
        flat = np.concatenate([np.ravel(arrays[place]).view(np.uint8) for place in bucket])
        for start in range(0, flat.size, _BUCKET_BYTES):
            flat[start : start + _BUCKET_BYTES] = send(flat[start : start + _BUCKET_BYTES])
        ends = np.cumsum([arrays[place].nbytes for place in bucket])
        for place, part in zip(bucket, np.split(flat, ends)):
            results[place] = part.view(arrays[place].dtype).reshape(arrays[place].shape)
    return results


def mean_of(group: Group, arrays: Sequence[np.ndarray]) -> List[np.ndarray]:
    """The ranks' mean of each floating-point array, in as few collectives as their size allows."""
    means = []
    for bucket in fill_buckets(arrays, np.size, _MEAN_ELEMENTS):
        wide = np.result_type(np.float32, *{each.dtype for each in bucket})
        add_up = functools.partial(group.by_messages().sum, name="gradwire_mean")
        flat = np.concatenate([np.ravel(each).astype(wide) for each in bucket])
        mean = on_vectors(add_up, tf.as_dtype(wide))(flat) / group.size
        parts = np.split(mean, np.cumsum([each.size for each in bucket])[:-1])
        means += [part.reshape(each.shape).astype(each.dtype) for part, each in zip(parts, bucket)]
    return means
