"""Chooses held-out images where the data has no split of its own."""

import hashlib
import re
from pathlib import Path
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

_EXPOSURE = re.compile(r"exp([0-9]+)_(.*?)([0-9]*)", re.IGNORECASE)
_LARGEST_SERIAL_GAP = 1000


class Photograph(NamedTuple):
    path: Path
    defective: bool

    pixels_digest: str
    """Equal for copies of one image."""

    original: Optional[str] = None
    """Equal for augmented versions of one image."""


def original_of(name: str) -> Optional[str]:
    """Roboflow calls each version of part.png part_png.rf.<hash>.jpg."""
    original, mark, _ = name.rpartition("/")[2].partition(".rf.")
    return original if mark else None


def choose_held_out(candidates: Sequence[Photograph], share: float) -> Set[int]:
    """The indices to hold out: `share` of the defective subjects and of the clean ones.

    A subject is one thing photographed, with all its exposures, copies and versions. Subjects are
    ranked by a hash of their pixels, so the choice depends on no seed and on no location, and
    adding images moves few others. With two subjects of a kind or more, both sides get one.
    """

    def rank(subject: List[int]) -> bytes:
        first = min(candidates[index].pixels_digest for index in subject)
        return hashlib.sha256(first.encode()).digest()

    subjects = sorted(_subjects(candidates), key=rank)
    chosen: Set[int] = set()
    for defective in (True, False):
        kind = [one for one in subjects if any(candidates[i].defective for i in one) == defective]
        count = min(max(round(share * len(kind)), 1), len(kind) - 1)
        chosen.update(index for subject in kind[:count] for index in subject)
    return chosen


def _subjects(candidates: Sequence[Photograph]) -> List[List[int]]:
    first_copy: Dict[str, int] = {}
    copies = [
        (first_copy.setdefault(key, index), index)
        for index, candidate in enumerate(candidates)
        for key in filter(None, [candidate.pixels_digest, candidate.original])
    ]
    subject_of = [[index] for index in range(len(candidates))]
    for one, other in [*copies, *_exposure_links(candidates)]:
        if subject_of[one] is not subject_of[other]:
            for index in subject_of[other]:
                subject_of[one].append(index)
                subject_of[index] = subject_of[one]
    return [subject for index, subject in enumerate(subject_of) if subject[0] == index]


def _exposure_links(candidates: Sequence[Photograph]) -> Iterator[Tuple[int, int]]:
    """Pairs of images named `expN_<name><serial>` that show the same subject.

    They share a serial number or, as in the magnetic-tile set, were shot in one burst: their
    serials are close, and the burst ends when an exposure number comes up again.
    """
    series: Dict[Tuple[Path, str], List[Tuple[int, int, int]]] = {}
    for index, candidate in enumerate(candidates):
        match = _EXPOSURE.fullmatch(candidate.path.stem)
        if match:
            exposure, name, serial = match.groups()
            shot = (int(serial or 0), int(exposure), index)
            series.setdefault((candidate.path.parent, name), []).append(shot)
    for shots in series.values():
        shots.sort()
        burst = {shots[0][1]}
        for (last_serial, _, last_index), (number, level, index) in zip(shots, shots[1:]):
            gap = number - last_serial
            if gap == 0 or (gap <= _LARGEST_SERIAL_GAP and level not in burst):
                yield last_index, index
            else:
                burst.clear()
            burst.add(level)
