"""Makes a data set of an `input_fn` that returns tensors: an iterator's, a queue's or constants."""

import re
from typing import Any, Callable, Dict, Iterator, List, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.graphs import host_only, upstream

_READERS = re.compile("IteratorGetNext.*|QueueDequeue.*|.*PyFunc|ReaderRead.*")


def is_batch(value: Any) -> bool:
    parts = _parts_of(value)
    return bool(parts) and all(isinstance(part, tf.Tensor) for part in parts)


def as_dataset(batch: Any, build: Callable[[], Any], repeats: bool) -> tf.data.Dataset:
    """The values of `batch`, which `build` makes again in a graph and a session of their own.

    Tensors that read nothing give one batch, unless it `repeats`.
    """
    batch, parts = _without_blank_labels(batch), _parts_of(batch)

    def read() -> Iterator[Tuple[np.ndarray, ...]]:
        with tf.Graph().as_default():
            tensors = _parts_of(build())
            # This runs on a thread of the shared pool, which may have no other to spare.
            config = host_only(use_per_session_threads=True)
            session = tf.train.SingularMonitoredSession(config=config)
        with session:
            while not session.should_stop():
                yield tuple(session.run(tensors))

    types, shapes = tuple(part.dtype for part in parts), tuple(part.shape for part in parts)
    dataset = tf.data.Dataset.from_generator(read, types, shapes)
    dataset = dataset.map(lambda *values: tf.nest.pack_sequence_as(batch, values, True))
    reads = any(_READERS.fullmatch(op.type) for op in upstream(part.op for part in parts))
    return dataset if reads or repeats else dataset.take(1)


def collections_of(graph: tf.Graph) -> Dict[str, List[Any]]:
    return {key: graph.get_collection(key) for key in graph.get_all_collection_keys()}


def put_back(graph: tf.Graph, collections: Dict[str, List[Any]]) -> None:
    """So that no session starts a queue or fills a table that was added since."""
    for key in graph.get_all_collection_keys():
        graph.get_collection_ref(key)[:] = collections.get(key, [])


def _without_blank_labels(batch: Any) -> Any:
    is_unlabelled = isinstance(batch, (tuple, list)) and len(batch) == 2 and batch[1] is None
    return batch[0] if is_unlabelled else batch


def _parts_of(batch: Any) -> List[tf.Tensor]:
    return list(tf.nest.flatten(_without_blank_labels(batch), expand_composites=True))
