"""Square training crops, most of them around a defect."""

import threading
from typing import Dict, List, NamedTuple, Sequence, Tuple

import numpy as np
from PIL import Image, ImageFilter

from gradwire.pipelines.io.image_files import as_image
from gradwire.pipelines.segmentation.samples import DEFECT_LEVEL, Sample, histogram, moments
from gradwire.pipelines.source import ExampleSource

# At full jitter, each is multiplied or divided by up to this.
_ZOOM, _STRETCH, _GAMMA, _CONTRAST = 1.35, 1.15, 1.45, 1.3
_BRIGHTNESS, _NOISE = 0.3, 0.1  # In deviations of the image.
_BLURRED_SHARE, _NOISY_SHARE = 0.1, 0.15
_OVERHANG = 1 / 8

_of_thread = threading.local()


class CropOptions(NamedTuple):
    size: int

    per_image: int
    """An epoch has this many crops for each defective image."""

    defect_share: float
    """The chance that a crop shows its image's defect, not a random place in a random image."""

    augmentation: str

    shrink: float = 1.0
    """A crop's pixel is this many of the image's across."""

    jitter: float = 0.0
    """How much size, tone and sharpness vary, from 0 to 1."""

    has_moments: bool = False

    defect_tries: int = 1
    """A defect's crop is the one that shows most of its outline, of this many random ones."""


class CropSource(ExampleSource):
    """Gives a uint8 `image` and `mask`, and a `label` that is 1 if the crop shows a defect.

    Masks with class numbers also give `classes`. `moments` are the whole image's mean and
    deviation. The epoch is measured in defective images, so their share of the crops is the same
    however many clean images there are. An image smaller than the crop is extended by reflection.
    """

    def __init__(self, samples: Sequence[Sample], channels: int, options: CropOptions) -> None:
        self._samples = samples
        self._defective = [sample for sample in samples if sample.defective]
        self._options = options
        self._outline_rows: Dict[int, np.ndarray] = {}
        self._histograms: Dict[str, np.ndarray] = {}
        self.signature = {
            "image": (np.dtype(np.uint8), (options.size, options.size, channels)),
            "mask": (np.dtype(np.uint8), (options.size, options.size, 1)),
            "label": (np.dtype(np.int32), ()),
        }
        if any(sample.is_numbered for sample in samples):
            self.signature["classes"] = self.signature["mask"]
        if options.has_moments:
            self.signature["moments"] = (np.dtype(np.float32), (2,))

    def __len__(self) -> int:
        return len(self._defective) * self._options.per_image

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        random, options = _reseeded(seed), self._options
        extents = self._extents(random)
        if random.rand() < options.defect_share:
            number = index // options.per_image
            sample = self._defective[number]
            image, mask = sample.load()
            wanted = self._around_defect(number, mask, extents, random)
        else:
            sample = self._samples[random.randint(len(self._samples))]
            image, mask = sample.load()
            # Overshooting gives borders, which are rare in a uniform draw, their due.
            wanted = [random.randint(side) - part // 2 for side, part in zip(mask.shape, extents)]
        # Prediction extends an image by reflection, which must not look like a defect.
        overhang = (
            int(_OVERHANG * min(extents) * max(random.uniform(-1, 1), 0)) if options.jitter else 0
        )
        starts = [
            max(-overhang, min(start, side - extent + overhang))
            for start, side, extent in zip(wanted, mask.shape, extents)
        ]
        part = _window(mask, starts, extents)
        planes = {
            "image": _resized(_window(image, starts, extents), options.size, Image.BILINEAR),
            "mask": _resized(sample.levels(part), options.size, Image.BILINEAR),
        }
        if sample.is_numbered:
            planes["classes"] = _resized(part, options.size, Image.NEAREST)
        example = _turned(planes, options.augmentation, random)
        example["label"] = np.array(example["mask"].max() >= DEFECT_LEVEL, np.int32)
        if options.jitter or options.has_moments:
            if sample.name not in self._histograms:
                self._histograms[sample.name] = histogram(image)
            counts = self._histograms[sample.name]
            example["image"], example["moments"] = _toned(
                example["image"], counts, options.jitter, random
            )
        return {name: example[name] for name in self.signature}

    def _extents(self, random: np.random.RandomState) -> List[int]:
        """The rows and columns of the image that a crop covers."""
        side, jitter = self._options.size * self._options.shrink, self._options.jitter
        if not jitter:
            return [round(side)] * 2
        side *= _factor(_ZOOM, jitter, random)
        return [round(side * _factor(_STRETCH, jitter, random)) for _ in range(2)]

    def _around_defect(
        self, number: int, mask: np.ndarray, extents: List[int], random: np.random.RandomState
    ) -> List[int]:
        """The top left corner of a crop. Half a defect cannot teach how large the whole one is."""
        pixel = self._outline_pixel(number, mask, random)
        corners = [
            [place - random.randint(extent) for place, extent in zip(pixel, extents)]
            for _ in range(self._options.defect_tries)
        ]
        if len(corners) == 1:
            return corners[0]

        def outline_length(corner: List[int]) -> int:
            rows, columns = (slice(max(at, 0), at + extent) for at, extent in zip(corner, extents))
            return int(outline(self._defective[number].levels(mask[rows, columns])).sum())

        return max(corners, key=outline_length)

    def _outline_pixel(
        self, number: int, mask: np.ndarray, random: np.random.RandomState
    ) -> Tuple[int, int]:
        """A pixel on a defect's outline. Deep inside a large one, a crop has nothing to compare.

        Only an image's first crop scans its mask, and keeps one bit for each row.
        """
        levels = self._defective[number].levels
        if number not in self._outline_rows:
            self._outline_rows[number] = np.packbits(outline(levels(mask)).any(axis=1))
        rows = np.flatnonzero(np.unpackbits(self._outline_rows[number]))
        if not rows.size:  # The defect fills the image.
            return int(random.choice(mask.shape[0])), int(random.choice(mask.shape[1]))
        row = int(random.choice(rows))
        above = max(row - 1, 0)
        columns = np.flatnonzero(outline(levels(mask[above : row + 2]))[row - above])
        return row, int(random.choice(columns))


def _reseeded(seed: int) -> np.random.RandomState:
    """This thread's generator. Making a new one would take a third of a crop's time."""
    if not hasattr(_of_thread, "random"):
        _of_thread.random = np.random.RandomState()
    _of_thread.random.seed(seed)
    return _of_thread.random


def outline(levels: np.ndarray) -> np.ndarray:
    """The pixels of defects that touch the background."""
    defect = levels >= DEFECT_LEVEL
    inside = defect.copy()
    inside[1:] &= defect[:-1]
    inside[:-1] &= defect[1:]
    inside[:, 1:] &= defect[:, :-1]
    inside[:, :-1] &= defect[:, 1:]
    return defect ^ inside


def _window(array: np.ndarray, starts: Sequence[int], extents: Sequence[int]) -> np.ndarray:
    spans = list(zip(starts, extents, array.shape))
    inside = tuple(slice(max(start, 0), start + extent) for start, extent, _ in spans)
    padding = [(max(-start, 0), max(start + extent - side, 0)) for start, extent, side in spans]
    if not any(map(any, padding)):
        return array[inside]
    return np.pad(array[inside], padding + [(0, 0)] * (array.ndim - 2), mode="symmetric")


def _resized(array: np.ndarray, size: int, method: int) -> np.ndarray:
    if array.shape[:2] != (size, size):
        array = np.asarray(as_image(array).resize((size, size), method))
    return np.atleast_3d(array)


def _turned(
    planes: Dict[str, np.ndarray], augmentation: str, random: np.random.RandomState
) -> Dict[str, np.ndarray]:
    direction = turn = 0
    if augmentation != "none":
        direction = -1 if random.rand() < 0.5 else 1
        # A half turn after a left-right flip is an up-down flip. The reference never turns thrice.
        turns = {"flips": (0, 2), "flips_and_turns": (0, 1, 2, 3), "reference": (0, 1, 2)}
        turn = random.choice(turns[augmentation])
    return {
        name: np.rot90(plane[:, :: direction or 1], turn).copy() for name, plane in planes.items()
    }


def _toned(
    crop: np.ndarray, counts: np.ndarray, jitter: float, random: np.random.RandomState
) -> Tuple[np.ndarray, np.ndarray]:
    """The crop under other lighting, and the moments of its image, which has these `counts`."""
    if not jitter:
        return crop, moments(counts)
    curve = np.rint(255 * np.linspace(0, 1, 256) ** _factor(_GAMMA, jitter, random))
    crop, (mean, deviation) = curve.astype(np.uint8)[crop], moments(counts, curve)
    if random.rand() < _BLURRED_SHARE:
        blur = ImageFilter.GaussianBlur(jitter * random.uniform(0.3, 0.8))
        crop = np.atleast_3d(np.asarray(as_image(crop).filter(blur)))
    if random.rand() < _NOISY_SHARE:
        noise = random.normal(0, jitter * _NOISE * deviation * random.rand(), crop.shape)
        crop = np.clip(np.rint(crop + noise), 0, 255).astype(np.uint8)
    # A z-score would undo a change of the pixels, and false moments clip none of them.
    mean += jitter * _BRIGHTNESS * deviation * random.uniform(-1, 1)
    return crop, np.array([mean, deviation * _factor(_CONTRAST, jitter, random)], np.float32)


def _factor(most: float, jitter: float, random: np.random.RandomState) -> float:
    return float(most ** (jitter * random.uniform(-1, 1)))
