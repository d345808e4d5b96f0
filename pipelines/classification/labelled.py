"""What every format of labelled images is read into."""

import abc
import contextlib
import hashlib
from typing import Any, Callable, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.io.conventions import NEW_JOB, Conventions


class StoredExample(NamedTuple):
    """One example as it is stored."""

    image: Union[bytes, np.ndarray]
    """The content of an image file, or pixels [height, width, channels]."""

    label: int

    place: str
    """Where it came from, for messages: the file, and the record's number if it has many."""

    recurs: bool = False
    """It will be read in each epoch, so its pixels are worth keeping."""


class LabelledImages(abc.ABC):
    """One split. It holds an index only, and any thread may read any record."""

    shape: Optional[Tuple[int, int, int]] = None
    """The height, width and channels, if the format fixes them."""

    dtype: np.dtype = np.dtype(np.uint8)
    """float32 only where uint8 would lose something. 1.0 then means what 255 does."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of records."""

    @abc.abstractmethod
    def read(self, index: int) -> StoredExample:
        """Raises `DataError`, naming the file and the record, if it cannot be read."""

    def content_digest(self) -> bytes:
        """Of every image, as it is stored. A format that has a faster way overrides this."""
        return self.digest_of(range(len(self)))

    def digest_of(self, indices: range, prefix: bytes = b"") -> bytes:
        digest = hashlib.sha256(prefix)
        for index in indices:
            with contextlib.suppress(DataError):  # It is reported, or skipped, in its turn.
                image = self.read(index).image
                digest.update(image if isinstance(image, bytes) else image.tobytes())
        return digest.digest()


class IndexedImages(LabelledImages):
    labels: Any
    """An array of every record's class number."""

    def __len__(self) -> int:
        return len(self.labels)


class ComputedImages(LabelledImages):
    """Records that a function makes, or takes from other images, as they are read."""

    def __init__(
        self,
        length: int,
        read: Callable[[int], StoredExample],
        shape: Optional[Tuple[int, int, int]],
        dtype: np.dtype = LabelledImages.dtype,
    ) -> None:
        self._length, self._read, self.shape, self.dtype = length, read, shape, dtype

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> StoredExample:
        return self._read(index)


class ImageSet(NamedTuple):
    training: LabelledImages
    held_out: LabelledImages
    class_names: Sequence[str]

    description: str
    """One line for the user: the format, the counts, and whether the data is generated."""

    fingerprint: str
    """Changes when the examples do, but not when their folder is moved."""

    skipped: Sequence[str] = ()
    """One message for each fault that was passed over while the index was made."""

    conventions: Conventions = NEW_JOB
