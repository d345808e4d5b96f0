"""What the numbers in arrays and raw records mean as pixels and as labels."""

from typing import Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.io.class_names import MAX_CLASSES
from gradwire.pipelines.io.image_files import MAX_PIXELS

# Twice the error of pixel / 255 or pixel * (1 / 255) in float32, as a distance between levels.
_ROUNDING = 6e-5


class PixelSurvey:
    """Finds out, a part at a time, whether uint8 holds some images without loss."""

    def __init__(self) -> None:
        self._are_levels = self._are_fractions = True
        self._largest = 0.0

    def add(self, values: np.ndarray) -> None:
        """Takes finite values."""
        if not values.size:
            return
        self._largest = max(self._largest, float(values.max()))
        if values.min() < 0 or self._largest > 255:
            self._are_levels = self._are_fractions = False
        if self._are_levels and values.dtype.kind == "f":
            self._are_levels = bool((np.rint(values) == values).all())
        self._are_fractions &= self._largest <= 1
        if self._are_fractions and values.dtype.kind == "f":
            levels = values * np.float32(255)
            self._are_fractions = bool(np.abs(levels - np.rint(levels)).max() <= _ROUNDING)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self._are_levels or self._are_fractions else np.float32)

    def convert(self, values: np.ndarray) -> np.ndarray:
        """Surveyed values as `dtype`. Where none is above 1, 1 is white."""
        if self._are_fractions:
            return np.rint(values * np.float32(255)).astype(np.uint8)
        return values.astype(self.dtype)


def check_image_shape(shape: Tuple[int, ...], place: str) -> Tuple[int, int, int]:
    """The height, width and channels of one image, which may be stored without the last."""
    full = (*shape, 1) if len(shape) == 2 else tuple(shape)
    if len(full) != 3 or full[2] not in (1, 3) or not min(full):
        raise DataError(
            f"{place}: an image has shape {list(shape)}, but must be [height, width] or "
            "[height, width, channels] with 1 or 3 channels."
        )
    if full[0] * full[1] > MAX_PIXELS:
        raise DataError(f"{place}: an image has more than {MAX_PIXELS:,} pixels (8192 x 8192).")
    return full[0], full[1], full[2]


def square_shape(count: int, place: str) -> Tuple[int, int, int]:
    """The shape of a square image of `count` values. No count fits both 1 and 3 channels."""
    for channels in (1, 3):
        side = round((count / channels) ** 0.5)
        if count and side * side * channels == count:
            return check_image_shape((side, side, channels), place)
    raise DataError(
        f"{place}: an image has {count:,} values and no stored shape, so it must be square with 1 "
        "or 3 channels, but no such image has that many."
    )


def class_numbers(labels: np.ndarray, place: str) -> np.ndarray:
    """int32 [N] from class numbers, [N] or [N, 1], or from one-hot rows."""
    if labels.dtype.kind not in "biuf" or labels.ndim not in (1, 2):
        raise DataError(
            f"{place}: labels must be class numbers or one-hot rows, but are {labels.dtype} of "
            f"shape {list(labels.shape)}."
        )
    if labels.ndim == 2 and labels.shape[1] != 1:
        is_one = labels == 1
        valid = (is_one.sum(axis=1) == 1) & (is_one | (labels == 0)).all(axis=1)
        numbers, wanted = is_one.argmax(axis=1), "one-hot"
    else:
        numbers, wanted = labels.reshape(-1), f"a whole number from 0 to {MAX_CLASSES - 1:,}"
        with np.errstate(invalid="ignore"):
            valid = (numbers >= 0) & (numbers < MAX_CLASSES) & (numbers % 1 == 0)
    if not valid.all():
        row = int(valid.argmin())
        where = f"{place}, record {row}" if len(labels) > 1 else place
        label = np.array2string(labels[row], threshold=12)
        raise DataError(f"{where}: the label {label} is not {wanted}.")
    return numbers.astype(np.int32)
