"""Makes an `ImageSet` of the splits that a format gives, or holds out a share of its only one."""

import functools
import hashlib
import re
from pathlib import Path
from typing import List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.classification.deep_images import all_stretched, extents_in
from gradwire.pipelines.classification.labelled import (
    ComputedImages,
    ImageSet,
    IndexedImages,
    LabelledImages,
)
from gradwire.pipelines.io.bad_records import require_most_readable
from gradwire.pipelines.io.conventions import NEW_JOB, Conventions
from gradwire.pipelines.segmentation.pairing import SPLIT_WORDS, split_named

HELD_OUT_SHARE = 0.2

_SPLITS = {**SPLIT_WORDS, "eval": "val", "dev": "val", "t10k": "test"}
_FINGERPRINTED_RECORDS = 64


class NoRecordsError(DataError):
    """Its message is the cause alone, and lacks the path that the user gave."""


def split_in_name(name: str) -> Optional[str]:
    """`train`, `val` or `test`, after the last word in a file's name that stands for one."""
    words = re.findall(r"t10k|[a-z]+", name.casefold())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def split_of_file(path: Path) -> str:
    """By its name, or else its folder's. A file that neither places is trained on."""
    return split_in_name(path.name) or split_named(path.parent.name) or "train"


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


class DatasetIndex(NamedTuple):
    """What a format has found."""

    kind: str

    splits: Mapping[str, LabelledImages]
    """Some of `train`, `val` and `test`. None of them is empty."""

    class_names: Sequence[str]

    digest: bytes
    """Of what the index knows."""

    held: Optional[np.ndarray]
    """If there is only one split, the marks of the share to hold out."""

    skipped: Sequence[str] = ()
    notes: Sequence[str] = ()

    def given_splits(self) -> Tuple[LabelledImages, Optional[LabelledImages]]:
        """The training images, and the held-out ones if the data has a split of its own."""
        given = [self.splits[name] for name in self._used_splits()]
        return given[0], given[1] if len(given) > 1 else None

    def _used_splits(self) -> List[str]:
        return [name for name in ("train", "val", "test") if name in self.splits][:2]

    def describe(self, training: LabelledImages, held_out: Optional[LabelledImages]) -> str:
        shape = " of {} x {} x {}".format(*training.shape) if training.shape else ""
        held = "none" if held_out is None else f"{len(held_out):,}"
        classes = f", {len(self.class_names):,} classes" if self.class_names else ""
        remarks = [
            f"{self.kind}: {len(training):,} training images{shape}, {held} held out{classes}"
        ]
        if len(self.splits) == 1 and held_out is not None:
            remarks.append(f"no split is given, so about {HELD_OUT_SHARE:.0%} is held out")
        if len(self.splits) == 3:
            remarks.append(f"{len(self.splits['test']):,} test image(s) are not used")
        return "; ".join([*remarks, *self.notes])

    def stretched(self) -> "DatasetIndex":
        """For use without a model, which would have a range of its own. Floats stay as they are."""
        if self.given_splits()[0].dtype != np.uint8:
            return self
        conventions = NEW_JOB.settled(lambda: extents_in(self.given_splits()[0]))
        if not conventions.value_range:
            return self
        splits = {name: all_stretched(images, conventions) for name, images in self.splits.items()}
        return self._replace(splits=splits, notes=[*self.notes, *conventions.notes()])

    def image_set(self, conventions: Conventions) -> ImageSet:
        training, held_out = self.given_splits()
        if held_out is None:
            held = np.asarray(self.held)
            training, held_out = _subset(training, ~held), _subset(training, held)
        # The first part alone is what older model directories have stored.
        spread = hashlib.sha256(self.digest + _sample_digest(training) + _sample_digest(held_out))
        whole = hashlib.sha256(b"" if self.held is None else self.held.tobytes())
        for name in self._used_splits():
            whole.update(self.splits[name].content_digest())
        conventions = conventions.settled(functools.partial(extents_in, training))
        if conventions.value_range:  # Under another range, the same files are other data.
            whole.update(np.array(conventions.value_range, np.float64).tobytes())
        fingerprint = f"{spread.hexdigest()}+{whole.hexdigest()}"
        description = "; ".join([self.describe(training, held_out), *conventions.notes()])
        return ImageSet(
            training=all_stretched(training, conventions),
            held_out=all_stretched(held_out, conventions),
            class_names=self.class_names,
            description=description,
            fingerprint=fingerprint,
            skipped=self.skipped,
            conventions=conventions,
        )


def found_by_labels(
    kind: str,
    splits: Mapping[str, IndexedImages],
    fewest_classes: int,
    names: Mapping[int, str],
    skipped: Sequence[str] = (),
) -> DatasetIndex:
    """For formats that store class numbers. A class that `names` lacks is called by its number."""
    numbers = {split: np.asarray(splits[split].labels, np.int32) for split in sorted(splits)}
    numbers = {split: values for split, values in numbers.items() if len(values)}
    if not numbers:
        cause = f"No record can be read. The first: {skipped[0]}" if skipped else "It is empty."
        raise NoRecordsError(cause)
    records = len(skipped) + sum(map(len, numbers.values()))
    require_most_readable(len(skipped), records, "records", *skipped[:1])
    highest = max([*names, *(int(values.max()) for values in numbers.values())])
    count = max(highest + 1, fewest_classes)
    return DatasetIndex(
        kind,
        {split: splits[split] for split in numbers},
        [names.get(label, str(label)) for label in range(count)],
        hashlib.sha256(b"".join(values.tobytes() for values in numbers.values())).digest(),
        hold_out(next(iter(numbers.values()))) if len(numbers) == 1 else None,
        skipped,
    )


def _subset(images: LabelledImages, marks: np.ndarray) -> LabelledImages:
    kept = np.flatnonzero(marks)
    return ComputedImages(
        len(kept), lambda at: images.read(int(kept[at])), images.shape, images.dtype
    )


def _sample_digest(images: LabelledImages) -> bytes:
    sample = range(0, len(images), len(images) // _FINGERPRINTED_RECORDS + 1)
    return images.digest_of(sample, prefix=str(len(images)).encode())
