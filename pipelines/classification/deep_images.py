"""Brings labelled images of more than 8 bits to 8, over their data set's own range."""

import contextlib
from typing import List

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.classification.decoding import is_jpeg
from gradwire.pipelines.classification.labelled import ComputedImages, LabelledImages, StoredExample
from gradwire.pipelines.io.conventions import Conventions, extent_of
from gradwire.pipelines.io.image_files import own_values

_MEASURED_RECORDS = 256
_BEYOND_WHITE = 16  # Floats in which 1 is white, or which are standardised, stay below it.


def all_stretched(images: LabelledImages, conventions: Conventions) -> LabelledImages:
    dtype = np.dtype(np.uint8) if conventions.value_range else images.dtype
    return ComputedImages(
        len(images), lambda at: stretched(images.read(at), conventions), images.shape, dtype
    )


def stretched(record: StoredExample, conventions: Conventions) -> StoredExample:
    image, levels = record.image, None
    if isinstance(image, bytes):
        levels = None if is_jpeg(image) else conventions.levels(record.place, image)
    elif conventions.value_range and image.dtype != np.uint8:
        levels = conventions.stretch(image)
    return record if levels is None else record._replace(image=levels)


def extents_in(images: LabelledImages) -> List[np.ndarray]:
    """The `extent_of` each deep image in an even sample."""
    extents = []
    for index in range(0, len(images), len(images) // _MEASURED_RECORDS + 1):
        with contextlib.suppress(DataError):  # It is reported, or skipped, in its turn.
            image, _, place, _ = images.read(index)
            if isinstance(image, bytes):
                values = own_values(place, image)
            else:
                values = None if image.dtype == np.uint8 else image
            if values is not None:
                extents.append(extent_of(values))
    if extents and images.dtype != np.uint8 and np.median(extents, axis=0)[2] <= _BEYOND_WHITE:
        return []
    return extents
