"""TensorGraph's records: each array's row is one bytes feature, without its shape or type."""

import os
from pathlib import Path
from typing import List, Mapping, Optional, Sequence, Tuple, Union

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError, UsageError
from gradwire.files import atomic_write
from gradwire.graphs import DTypeLike
from gradwire.pipelines.io import record_files
from gradwire.pipelines.io.bad_records import BadRecords

PathLike = Union[str, "os.PathLike[str]"]
Shapes = Mapping[str, Sequence[int]]

_QUEUE_THREADS = 4
_QUEUE_BATCHES, _LEAST_QUEUED_BATCHES = 10, 5


def serialize(features: Mapping[str, Union[bytes, int]]) -> bytes:
    """A `tf.train.Example` with one value for each key."""
    example = tf.train.Example()
    for key, value in features.items():
        feature = example.features.feature[key]
        (feature.bytes_list if isinstance(value, bytes) else feature.int64_list).value.append(value)
    return example.SerializeToString(deterministic=True)


def make_tfrecords_from_arrs(
    data_records: Mapping[str, np.ndarray], save_path: PathLike, dtype: DTypeLike = np.float32
) -> None:
    """Writes one record for each row of equally long arrays. The file appears only when whole."""
    lengths = {key: len(rows) for key, rows in data_records.items()}
    if len(set(lengths.values())) != 1:
        raise UsageError(f"data_records must hold equally long arrays, got the lengths {lengths}.")
    path, stored = Path(save_path), tf.as_dtype(dtype).as_numpy_dtype
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file, tf.io.TFRecordWriter(os.fsencode(file.name)) as writer:
        for rows in zip(*data_records.values()):
            blobs = (np.asarray(row, stored).tobytes() for row in rows)
            writer.write(serialize(dict(zip(data_records, blobs))))


def read_arrs_from_tfrecords(
    tfrecords_filename: PathLike, data_shapes: Shapes, dtype: DTypeLike = np.float32
) -> List[List[np.ndarray]]:
    """For each record, its arrays in the order of `data_shapes`."""
    stored = np.dtype(tf.as_dtype(dtype).as_numpy_dtype)
    return [
        _arrays(record, data_shapes, stored)
        for path in record_files.matching_files(str(tfrecords_filename))
        for record in record_files.scan(path, _StrictRecords(skip=False))
    ]


def read_and_decode(
    tfrecords_filename_list: Union[PathLike, Sequence[PathLike]],
    data_shapes: Shapes,
    batch_size: int,
    dtype: DTypeLike = tf.float32,
    capacity: Optional[int] = None,
    min_after_dequeue: Optional[int] = None,
) -> List[Tuple[str, tf.Tensor]]:
    """(name, batch) pairs from an endless shuffling queue. Start the queue runners to fill it.

    The queue holds 10 batches and keeps 5, unless `capacity` and `min_after_dequeue` say otherwise.
    """
    given = tfrecords_filename_list
    patterns = [given] if isinstance(given, (str, os.PathLike)) else given
    paths = [path for pattern in patterns for path in record_files.matching_files(str(pattern))]
    dtype = tf.as_dtype(dtype)
    # A wrong shape would otherwise show only as a queue that has closed.
    first = next(
        (one for path in paths for one in record_files.scan(path, _StrictRecords(False))), None
    )
    if first is None:
        raise DataError(f"{given}: there are no records.")
    _arrays(first, data_shapes, np.dtype(dtype.as_numpy_dtype))
    if min_after_dequeue is None:
        min_after_dequeue = _LEAST_QUEUED_BATCHES * batch_size
        if capacity is not None:
            min_after_dequeue = min(min_after_dequeue, capacity // 2)
    if capacity is None:
        capacity = max(_QUEUE_BATCHES * batch_size, min_after_dequeue + batch_size)
    names = tf.train.string_input_producer(list(map(os.fsencode, paths)))
    _, content = tf.TFRecordReader().read(names)
    blobs = tf.parse_single_example(
        content, {key: tf.FixedLenFeature([], tf.string) for key in data_shapes}
    )
    row = {
        key: tf.reshape(tf.decode_raw(blobs[key], dtype), shape)
        for key, shape in data_shapes.items()
    }
    batch = tf.train.shuffle_batch(row, batch_size, capacity, min_after_dequeue, _QUEUE_THREADS)
    return [(key, batch[key]) for key in data_shapes]


class MakeTFRecords:
    """The same functions, where TensorGraph has them."""

    make_tfrecords_from_arrs = staticmethod(make_tfrecords_from_arrs)
    read_arrs_from_tfrecords = staticmethod(read_arrs_from_tfrecords)
    read_and_decode = staticmethod(read_and_decode)


class _StrictRecords(BadRecords):
    """These functions have no way to skip a record, so their errors offer none."""

    def report(self, message: str) -> None:
        raise DataError(message)


def _arrays(
    record: record_files.ScannedRecord, shapes: Shapes, dtype: np.dtype
) -> List[np.ndarray]:
    features, arrays = record_files.Features(record), []
    for key, shape in shapes.items():
        blob = features.blob(key)
        try:
            arrays.append(np.frombuffer(blob, dtype).reshape(shape).copy())
        except ValueError:
            raise DataError(
                f"{record.place}: {key} has {len(blob):,} bytes, which is not {dtype} of shape "
                f"{shape}."
            ) from None
    return arrays
