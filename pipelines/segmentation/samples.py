"""The types that the layouts, the checks and the crops pass to each other."""

from pathlib import Path
from typing import Callable, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
from PIL import Image

from gradwire.pipelines.io.conventions import NEW_JOB, Conventions
from gradwire.pipelines.io.image_cache import image_cache

DEFECT_LEVEL = 128
"""A mask pixel at or above this level is part of a defect."""

IGNORE = 255
"""Among class numbers, a pixel that is neither learnt from nor scored. 0 is the background."""

Pair = Tuple[np.ndarray, np.ndarray]
"""A uint8 image [height, width, channels], and its uint8 mask [height, width] of levels or of
class numbers."""

Painter = Callable[[Tuple[int, int]], np.ndarray]
"""Makes a mask of class numbers for an image of this height and width."""


class ImageFiles(NamedTuple):
    """Files that a layout has paired, before they are read."""

    image: Path
    mask: Optional[Path]

    split: Optional[str]
    """`train`, `val`, `test`, or None where the layout does not say."""

    listed_at: Optional[str] = None
    """The file and line that name these files. A mask named there must show a defect."""

    paint: Optional[Painter] = None

    embedded: Optional[Callable[[], bytes]] = None
    """Reads an image that is stored inside the file `image`."""


class FolderLayout(NamedTuple):
    name: str
    records: List[ImageFiles]

    notes: List[str]
    """What the user should know about files that are not used."""

    class_names: Sequence[str] = ()
    """Of the numbers from 1 up. With any, the masks come from `ImageFiles.paint`."""


def cached_pair(load: Callable[[], Pair], *key: object) -> Pair:
    """So that a crop of a large photograph does not decode it again."""
    planes = image_cache().get(lambda: np.dstack(load()), *key)
    return planes[..., :-1], planes[..., -1]


class Sample(NamedTuple):
    """A checked image, ready to be loaded. The arrays may be shared: do not change them."""

    name: str
    defective: bool
    load: Callable[[], Pair]

    is_numbered: bool = False
    """Whether its mask holds class numbers."""

    def levels(self, mask: np.ndarray) -> np.ndarray:
        """Any part of its mask as levels, where all classes are 255."""
        return ((mask != 0) & (mask != IGNORE)) * np.uint8(255) if self.is_numbered else mask


class SegmentationSet(NamedTuple):
    training: Sequence[Sample]
    held_out: Sequence[Sample]
    description: str
    fingerprint: str
    skipped: Sequence[str]

    validation: Sequence[Sample] = ()
    """Neither trained on nor reported: they choose the operating point."""

    class_names: Sequence[str] = ()

    loses_colour: bool = False
    """Whether colour images were read as grey."""

    conventions: Conventions = NEW_JOB


def histogram(image: np.ndarray) -> np.ndarray:
    """How often each level occurs in a uint8 image, over all its channels."""
    return np.array(Image.fromarray(image.reshape(len(image), -1)).histogram())


def moments(counts: np.ndarray, levels: Optional[np.ndarray] = None) -> np.ndarray:
    """The mean and deviation of a `histogram`, whose entries may have moved to other `levels`."""
    values = np.arange(256.0) if levels is None else levels.astype(np.float64)
    mean = np.average(values, weights=counts)
    return np.array([mean, np.average((values - mean) ** 2, weights=counts) ** 0.5], np.float32)


def usual_validation_share(defective_images: int) -> float:
    """A threshold that is chosen on one or two defects is worse than none."""
    return 0.15 if defective_images >= 20 else 0.0


def describe_split(
    training: Sequence[Sample], held_out: Sequence[Sample], validation: Sequence[Sample] = ()
) -> str:
    parts = {"training images": training, "for validation": validation, "held out": held_out}
    return ", ".join(
        f"{len(samples)} {role} ({sum(sample.defective for sample in samples)} defective)"
        for role, samples in parts.items()
        if samples or role != "for validation"
    )
