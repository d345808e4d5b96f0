"""Labelled images in arrays, in memory or mapped from a file."""

import hashlib
from typing import Iterator, Tuple, Union

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.classification.labelled import LabelledImages, StoredExample
from gradwire.pipelines.classification.values import PixelSurvey, check_image_shape, class_numbers
from gradwire.pipelines.io.binary_files import FileArray

_VALUES_PER_PART = 1 << 18


class ArrayImages(LabelledImages):
    """`images` is [N, H, W] or [N, H, W, C]; `labels` holds class numbers or one-hot rows.

    The images are not copied. Other types are delivered as uint8 where that loses nothing.
    """

    def __init__(
        self, images: Union[np.ndarray, FileArray], labels: np.ndarray, place: str = "array"
    ) -> None:
        images = images if isinstance(images, FileArray) else np.asarray(images)
        labels = np.asarray(labels)
        if images.dtype.kind not in "biuf":
            raise DataError(
                f"{place}: images must be numbers, all of one shape, but are {images.dtype}."
            )
        self.shape = check_image_shape(images.shape[1:], place)
        self.labels = class_numbers(labels, place)
        if len(images) != len(labels):
            raise DataError(f"{place}: has {len(images):,} images but {len(labels):,} labels.")
        self.num_classes = max(
            int(self.labels.max(initial=-1)) + 1, labels.shape[1] if labels.ndim == 2 else 0
        )
        self._images = images
        self._place = place
        self._survey = None if images.dtype == np.uint8 else PixelSurvey()
        if self._survey:
            for part in self._finite_parts():
                self._survey.add(part)
            self.dtype = self._survey.dtype

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int) -> StoredExample:
        image = self._images[index].reshape(self.shape)
        if self._survey:
            image = self._survey.convert(image)
        return StoredExample(image, int(self.labels[index]), f"{self._place}, record {index}")

    def content_digest(self) -> bytes:
        digest = hashlib.sha256()
        for _, part in self._parts():
            digest.update((self._survey.convert(part) if self._survey else part).tobytes())
        return digest.digest()

    def _parts(self) -> Iterator[Tuple[int, np.ndarray]]:
        step = max(1, _VALUES_PER_PART // int(np.prod(self.shape)))
        for start in range(0, len(self), step):
            yield start, self._images[start : start + step]

    def _finite_parts(self) -> Iterator[np.ndarray]:
        for start, part in self._parts():
            finite = np.isfinite(part).reshape(len(part), -1).all(axis=1)
            if not finite.all():
                raise DataError(
                    f"{self._place}, record {start + finite.argmin()}: has a NaN or an infinity."
                )
            yield part
