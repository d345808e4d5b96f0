"""Square training crops, most of them around a defect."""

from typing import Dict, NamedTuple, Sequence, Tuple

import numpy as np

from gradwire.pipelines.segmentation.samples import DEFECT_LEVEL, Sample
from gradwire.pipelines.source import ExampleSource

AUGMENTATIONS = ("none", "flips", "flips_and_turns", "reference")


class CropOptions(NamedTuple):
    size: int

    per_image: int
    """An epoch has this many crops for each defective image."""

    defect_share: float
    """The chance that a crop shows its image's defect, not a random place in a random image."""

    augmentation: str


class CropSource(ExampleSource):
    """Gives a uint8 `image` and `mask`, and a `label` that is 1 if the crop shows a defect.

    The epoch is measured in defective images, so their share of the crops is the same however many
    clean images there are. An image smaller than the crop is extended by reflection.
    """

    def __init__(self, samples: Sequence[Sample], channels: int, options: CropOptions) -> None:
        self._samples = samples
        self._defective = [sample for sample in samples if sample.defective]
        self._options = options
        self._outline_rows: Dict[int, np.ndarray] = {}
        self.signature = {
            "image": (np.dtype(np.uint8), (options.size, options.size, channels)),
            "mask": (np.dtype(np.uint8), (options.size, options.size, 1)),
            "label": (np.dtype(np.int32), ()),
        }

    def __len__(self) -> int:
        return len(self._defective) * self._options.per_image

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        random, size = np.random.RandomState(seed), self._options.size
        if random.rand() < self._options.defect_share:
            number = index // self._options.per_image
            image, mask = self._defective[number].load()
            pixel = self._outline_pixel(number, mask, random)
            wanted = [place - random.randint(size) for place in pixel]
        else:
            image, mask = self._samples[random.randint(len(self._samples))].load()
            # Overshooting gives borders, which are rare in a uniform draw, their due.
            wanted = [random.randint(side) - size // 2 for side in mask.shape]
        top, left = (max(0, min(start, side - size)) for start, side in zip(wanted, mask.shape))
        window = np.s_[top : top + size, left : left + size]
        crop = np.dstack([image[window], mask[window]])
        if crop.shape[:2] != (size, size):
            padding = [(0, size - crop.shape[0]), (0, size - crop.shape[1]), (0, 0)]
            crop = np.pad(crop, padding, mode="symmetric")
        crop = _augment(crop, self._options.augmentation, random)
        return {
            "image": np.ascontiguousarray(crop[..., :-1]),
            "mask": np.ascontiguousarray(crop[..., -1:]),
            "label": np.array(crop[..., -1].max() >= DEFECT_LEVEL, np.int32),
        }

    def _outline_pixel(
        self, number: int, mask: np.ndarray, random: np.random.RandomState
    ) -> Tuple[int, int]:
        """A pixel on a defect's outline. Deep inside a large one, a crop has nothing to compare.

        Only an image's first crop scans its mask, and keeps one bit for each row.
        """
        if number not in self._outline_rows:
            self._outline_rows[number] = np.packbits(_outline(mask).any(axis=1))
        rows = np.flatnonzero(np.unpackbits(self._outline_rows[number]))
        if not rows.size:  # The defect fills the image.
            return int(random.choice(mask.shape[0])), int(random.choice(mask.shape[1]))
        row = int(random.choice(rows))
        above = max(row - 1, 0)
        return row, int(random.choice(np.flatnonzero(_outline(mask[above : row + 2])[row - above])))


def _outline(mask: np.ndarray) -> np.ndarray:
    defect = mask >= DEFECT_LEVEL
    around = np.pad(defect, 1, mode="edge")
    return defect & ~(around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:])


def _augment(crop: np.ndarray, augmentation: str, random: np.random.RandomState) -> np.ndarray:
    if augmentation == "none":
        return crop
    if random.rand() < 0.5:
        crop = crop[:, ::-1]
    # A half turn after a left-right flip is an up-down flip. The reference never turns three times.
    turns = {"flips": (0, 2), "flips_and_turns": (0, 1, 2, 3), "reference": (0, 1, 2)}
    return np.rot90(crop, random.choice(turns[augmentation]))
