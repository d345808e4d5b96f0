"""The types that the layouts, the checks and the crops pass to each other."""

from pathlib import Path
from typing import Callable, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

DEFECT_LEVEL = 128
"""A mask pixel at or above this level is part of a defect."""

Pair = Tuple[np.ndarray, np.ndarray]
"""A uint8 image [height, width, channels] and its uint8 mask [height, width], 0 to 255."""


class Record(NamedTuple):
    """Files that a layout has paired, before they are read."""

    image: Path
    mask: Optional[Path]

    split: Optional[str]
    """`train`, `val`, `test`, or None where the layout does not say."""

    listed_at: Optional[str] = None
    """The file and line that name these files. A mask named there must show a defect."""


class Layout(NamedTuple):
    name: str
    records: List[Record]

    notes: List[str]
    """What the user should know about files that are not used."""


class Sample(NamedTuple):
    """A checked image, ready to be loaded. The arrays may be shared: do not change them."""

    name: str
    defective: bool
    load: Callable[[], Pair]


class SegmentationSet(NamedTuple):
    training: Sequence[Sample]
    held_out: Sequence[Sample]
    description: str
    fingerprint: str
    skipped: Sequence[str]


def describe_split(training: Sequence[Sample], held_out: Sequence[Sample]) -> str:
    return ", ".join(
        f"{len(samples)} {role} ({sum(sample.defective for sample in samples)} defective)"
        for samples, role in ((training, "training images"), (held_out, "held out"))
    )
