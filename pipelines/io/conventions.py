"""How a job reads its images. It settles that once, and saves it for every later command."""

from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.io.image_files import Place, as_image, image_pixels, own_values, read_image

READING_VERSION = 2

_NEARLY_BLACK = 16
_PIXELS_PER_OUTLIER = 10_000


class Conventions(NamedTuple):
    reading_version: Optional[int] = None
    """None for a new job. docs/data.md says how version 1 differs."""

    value_range: Optional[Sequence[float]] = None
    """The values of deep images that become 0 and 255. None if training had no such image."""

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> "Conventions":
        return cls(*map(params.get, cls._fields))

    @property
    def is_version_1(self) -> bool:
        return self.reading_version == 1

    def settled(self, extents: Callable[[], Sequence[np.ndarray]]) -> "Conventions":
        """Fixes a new job's range from `extents()`, one for each deep image. Others keep theirs."""
        return self if self.reading_version else Conventions(READING_VERSION, _range(extents()))

    def derived_params(self) -> Dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}

    def notes(self) -> List[str]:
        if not self.value_range:
            return []
        return ["deep images are scaled from {:g} (black) to {:g}".format(*self.value_range)]

    def stretch(self, values: np.ndarray) -> np.ndarray:
        low, high = self.value_range or ()
        return np.rint((values - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8)

    def levels(self, path: Place, content: Optional[bytes]) -> Optional[np.ndarray]:
        """A deep file as uint8 [height, width, channels]. None for one to be read as any other."""
        values = None if self.is_version_1 else own_values(path, content)
        if values is None:
            return None
        if self.value_range:
            return self.stretch(values)
        pixels = read_image(path, values.shape[2], content)
        if values.any() and pixels.max() <= _NEARLY_BLACK:
            raise DataError(
                f"{path}: its values end at {values.max():g}, which is nearly black to a model "
                "of 8-bit images. Save it with 8 bits as those were, or train on images like it."
            )
        return pixels

    def read(self, path: Place, content: Optional[bytes], channels: int) -> np.ndarray:
        """Any image file as uint8 [height, width, channels]."""
        levels = self.levels(path, content)
        if levels is None:
            return read_image(path, channels, content)
        return image_pixels(as_image(levels), channels, path)


NEW_JOB = Conventions()


def extent_of(values: np.ndarray) -> np.ndarray:
    """The least value, the least and the greatest but for a few pixels, and the greatest."""
    few = min(1 + values.size // _PIXELS_PER_OUTLIER, values.size - 1)
    places = [0, few, -1 - few, -1]
    return np.partition(values.ravel(), places)[places]


def _range(extents: Sequence[np.ndarray]) -> Optional[List[float]]:
    """Hot and dead pixels saturate, so that all others keep at least a third of the levels."""
    if not extents:
        return None
    (least, low), (high, most) = np.min(extents, 0)[:2].tolist(), np.max(extents, 0)[2:].tolist()
    if low < high:
        least, most = max(least, 2 * low - high), min(most, 2 * high - low)
    return [least, most if least < most else least + 1]
