"""Makes an `ImageSet` of the splits that a format gives, or holds out a share of its only one."""

import hashlib
import re
from typing import Dict, Optional, Sequence

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.classification.labelled import ImageSet, LabelledImages, Record

HELD_OUT_SHARE = 0.2

_SPLITS = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val", "eval": "val", "dev": "val",
    "test": "test", "testing": "test", "t10k": "test",
}  # fmt: skip
_FINGERPRINTED_RECORDS = 64


class Subset(LabelledImages):
    def __init__(self, images: LabelledImages, indices: np.ndarray) -> None:
        self.shape, self.dtype = images.shape, images.dtype
        self._images, self._indices = images, indices

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, index: int) -> Record:
        return self._images.read(int(self._indices[index]))


def split_in_name(name: str) -> Optional[str]:
    """`train`, `val` or `test`, after the last word in a file's name that stands for one."""
    words = re.findall(r"t10k|[a-z]+", name.casefold())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def stable_rank(name: bytes) -> int:
    """Orders records by chance, but alike on every machine and whatever else the data holds."""
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little")


def hold_out(labels: np.ndarray, ranks: Optional[np.ndarray] = None) -> np.ndarray:
    """Marks the share of each class that has the lowest ranks. A class of two gives one."""
    if ranks is None:
        ranks = np.random.RandomState(0).random_sample(len(labels))
    order = np.lexsort((ranks, labels))
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        count = min(max(round(HELD_OUT_SHARE * len(members)), 1), len(members) - 1)
        held[members[:count]] = True
    return held


def divide(images: LabelledImages, held: np.ndarray) -> Dict[str, LabelledImages]:
    """The splits of data that gives none."""
    return {
        "train": Subset(images, np.flatnonzero(~held)),
        "share": Subset(images, np.flatnonzero(held)),
    }


def with_training(splits: Dict[str, LabelledImages]) -> Dict[str, LabelledImages]:
    """Two splits or more. If they are `val` and `test`, the first is trained on."""
    return splits if "train" in splits else {"train": splits["val"], "test": splits["test"]}


def image_set(
    kind: str,
    splits: Dict[str, LabelledImages],
    class_names: Sequence[str],
    digest: bytes,
    skipped: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> ImageSet:
    """`splits` has `train` and one or more of `val`, `test` and `share`.

    `digest` covers what the format's index knows. A spread of whole records is added to it.
    """
    chosen = next(name for name in ("val", "test", "share") if name in splits)
    training, held_out = splits["train"], splits[chosen]
    shape = " of {} x {} x {}".format(*training.shape) if training.shape else ""
    remarks = [
        f"{kind}: {len(training):,} training images{shape}, {len(held_out):,} held out, "
        f"{len(class_names):,} classes"
    ]
    if chosen == "share":
        remarks.append(f"no split is given, so about {HELD_OUT_SHARE:.0%} is held out")
    if chosen == "val" and "test" in splits:
        remarks.append(f"{len(splits['test']):,} test image(s) are not used")
    fingerprint = hashlib.sha256(digest + _sample_digest(training) + _sample_digest(held_out))
    description = "; ".join([*remarks, *notes])
    return ImageSet(training, held_out, class_names, description, fingerprint.hexdigest(), skipped)


def _sample_digest(images: LabelledImages) -> bytes:
    digest = hashlib.sha256(str(len(images)).encode())
    for index in range(0, len(images), len(images) // _FINGERPRINTED_RECORDS + 1):
        try:
            image = images.read(index).image
        except DataError:
            continue  # It is reported, or skipped, when its turn comes.
        digest.update(image if isinstance(image, bytes) else image.tobytes())
    return digest.digest()
