"""A user's own `slim.dataset.Dataset`."""

from typing import Any, List

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.compat import as_function
from gradwire.errors import DataError, UsageError
from gradwire.graphs import private_session
from gradwire.pipelines.classification.labelled import LabelledImages, StoredExample
from gradwire.pipelines.classification.values import check_image_shape
from gradwire.pipelines.io import record_files
from gradwire.pipelines.io.bad_records import BadRecords

_ITEMS = ["image", "label"]


class SlimImages(LabelledImages):
    """Indexes the TFRecords in `dataset.data_sources`, and decodes them with `dataset.decoder`."""

    def __init__(self, dataset: Any, skip_bad_records: bool = False) -> None:
        reader = getattr(dataset.reader, "__name__", None)
        if dataset.reader is not None and reader != "TFRecordReader":
            raise UsageError(f"The Dataset's reader must be TFRecordReader, got {dataset.reader}.")
        self._build(dataset.decoder)
        self._index, bad = record_files.RecordIndex(), BadRecords(skip_bad_records)
        for pattern in _patterns(dataset.data_sources):
            for path in record_files.matching_files(pattern):
                for record in record_files.scan(path, bad):
                    self._index.add(record, record.content)
        self.skipped = bad.messages
        names = getattr(dataset, "labels_to_names", None) or {}
        count = getattr(dataset, "num_classes", None) or max(names, default=-1) + 1
        self.class_names = [str(names.get(label, label)) for label in range(count)]

    def __len__(self) -> int:
        return len(self._index)

    def read(self, index: int) -> StoredExample:
        content, place = self._index.read(index)
        try:
            image, label = self._decode(np.array(content, object))
        except tf.errors.OpError as error:
            cause = error.message.strip().splitlines()[0].rstrip(".")
            raise DataError(f"{place}: the Dataset's decoder cannot read it: {cause}.") from None
        return StoredExample(
            image.reshape(check_image_shape(image.shape, place)), int(label), place
        )

    def _build(self, decoder: Any) -> None:
        if not set(_ITEMS) <= set(decoder.list_items()):
            raise UsageError(
                "The Dataset's decoder must have the items image and label, but has "
                f"{', '.join(sorted(decoder.list_items()))}."
            )
        with tf.Graph().as_default() as graph:
            content = tf.placeholder(tf.string, [])
            try:
                image, label = decoder.decode(content, _ITEMS)
                label = tf.reshape(tf.cast(label, tf.int64), [])
            except ValueError as error:
                raise UsageError(
                    "The Dataset's decoder must give one label, and use no tensor that was made "
                    f"outside it: {error}"
                ) from error
            if image.dtype.is_floating:
                image = tf.cast(image, tf.float32)
            elif image.dtype != tf.uint8:
                raise UsageError(
                    f"The Dataset's images must be uint8 or floats, but are {image.dtype.name}."
                )
        self.dtype = np.dtype(image.dtype.as_numpy_dtype)
        if image.shape.is_fully_defined():
            self.shape = check_image_shape(tuple(image.shape.as_list()), "The Dataset's decoder")
        self._decode = as_function(private_session(graph), [content], [image, label])


def _patterns(sources: object) -> List[str]:
    if isinstance(sources, (list, tuple)):
        return [pattern for source in sources for pattern in _patterns(source)]
    return [str(sources)]
