"""Opens a folder of labelled images: recognises the layout, checks every file, and splits it."""

import functools
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable, Iterator, List, NamedTuple, Optional, Sequence, Tuple, TypeVar

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.io import image_files
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.segmentation.cache import PairCache
from gradwire.pipelines.segmentation.dagm import dagm_layout
from gradwire.pipelines.segmentation.holdout import Candidate, choose_held_out
from gradwire.pipelines.segmentation.mask_rules import AUTO, MaskRule, choose_rule
from gradwire.pipelines.segmentation.masks import Survey, survey_mask
from gradwire.pipelines.segmentation.pairing import paired_layout
from gradwire.pipelines.segmentation.samples import (
    DEFECT_LEVEL,
    Pair,
    Record,
    Sample,
    SegmentationSet,
    describe_split,
)

_MOST_CHECKING_THREADS = 4
_FILES_PER_ROUND = 32
_NEARLY_BLACK = 16

_Result = TypeVar("_Result")


class FolderOptions(NamedTuple):
    channels: int = 1

    held_out_share: float = 0.2
    """Applies where the folders give no split. 1 holds everything out, whatever they give."""

    held_out_split: str = "val"
    """Which of `val` and `test` to evaluate on where both exist."""

    missing_mask_is_clean: bool = False
    skip_bad_records: bool = False
    mask_rule: str = AUTO


class _Checked(NamedTuple):
    record: Record
    defect_share: float
    image_digest: str
    mask_digest: str
    loses_colour: bool
    loses_depth: bool


def open_folder(root: Path, options: FolderOptions) -> SegmentationSet:
    """Reads every file, so that training meets no bad one. Keeps none of their pixels."""
    if root.is_file():
        raise DataError(f"{root}: is a file. Give the folder that holds the images and masks.")
    bad = BadRecords(options.skip_bad_records)
    with image_files.quiet_decoders():
        listing = image_files.list_files(root)
        if not listing.images:
            raise DataError(f"{root}: has no image files.")
        layout = dagm_layout(listing, bad) or paired_layout(
            root, listing.images, options.missing_mask_is_clean, bad
        )
        surveys = dict(_each(_survey, layout.records, bad))
        rule = choose_rule(root, list(filter(None, surveys.values())), options.mask_rule)
        check = functools.partial(_check, channels=options.channels, rule=rule)
        checked = [one for _, one in _each(check, list(surveys), bad)]
    if not checked:
        raise DataError(f"{root}: no record can be read. The first: {bad.messages[0]}")
    training, held_out, split_notes = _split(root, checked, options, rule)
    cache = PairCache()

    def sample(one: _Checked) -> Sample:
        read = functools.partial(_read_pair, one.record, options.channels, rule)
        name = one.record.image.relative_to(root).as_posix()
        return Sample(name, one.defect_share > 0, functools.partial(cache.get, one.record, read))

    training_samples, held_out_samples = list(map(sample, training)), list(map(sample, held_out))
    remarks = [
        f"{layout.name}: {describe_split(training_samples, held_out_samples)}",
        f"masks: {rule.describe()}",
        *split_notes,
        *layout.notes,
        *_content_notes(checked, rule),
    ]
    digests = [
        [one.image_digest + one.mask_digest for one in part] for part in (training, held_out)
    ]
    fingerprint = hashlib.sha256(repr(digests).encode()).hexdigest()
    return SegmentationSet(
        training_samples, held_out_samples, "; ".join(remarks), fingerprint, bad.messages
    )


def _read_pair(record: Record, channels: int, rule: MaskRule) -> Pair:
    image = image_files.read_image(record.image, channels)
    return image, _matching_mask(record, image, rule)


def _matching_mask(record: Record, image: np.ndarray, rule: MaskRule) -> np.ndarray:
    height, width = image.shape[:2]
    if record.mask is None:
        return np.zeros((height, width), np.uint8)
    mask = rule.read(record.mask)
    if mask.shape != (height, width):
        turned = " Images are turned upright by their EXIF tag, and masks must match that."
        hint = turned if mask.shape == (width, height) else ""
        raise DataError(
            f"{record.mask}: is {mask.shape[1]} x {mask.shape[0]} pixels, but its image "
            f"{record.image} is {width} x {height}.{hint}"
        )
    return mask


def _survey(record: Record) -> Optional[Survey]:
    return survey_mask(record.mask) if record.mask else None


def _check(record: Record, channels: int, rule: MaskRule) -> _Checked:
    opened = image_files.open_image(record.image)
    image = image_files.image_pixels(opened, channels, record.image)
    mask = _matching_mask(record, image, rule)
    defect_share = np.count_nonzero(mask >= DEFECT_LEVEL) / mask.size
    if record.listed_at and record.mask and not defect_share:
        raise DataError(f"the image is flagged as defective, but {record.mask} is empty.")
    loses_colour = False
    if channels == 1 and opened.mode not in ("1", "L", "LA") and not image_files.is_deep(opened):
        loses_colour = bool((image_files.image_pixels(opened, 3, record.image) != image).any())
    loses_depth = image_files.is_deep(opened) and image.max() <= _NEARLY_BLACK
    return _Checked(record, defect_share, _digest(image), _digest(mask), loses_colour, loses_depth)


def _each(
    read: Callable[[Record], _Result], records: Sequence[Record], bad: BadRecords
) -> Iterator[Tuple[Record, _Result]]:
    """Reads the records in threads, and reports those that are bad."""
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_CHECKING_THREADS)) as pool:
        # In rounds, so that an error or Ctrl-C does not wait for all the remaining files.
        for start in range(0, len(records), _FILES_PER_ROUND):
            some = records[start : start + _FILES_PER_ROUND]
            for record, future in [(record, pool.submit(read, record)) for record in some]:
                try:
                    yield record, future.result()
                except DataError as error:
                    bad.report(f"{record.listed_at}: {error}" if record.listed_at else str(error))


def _split(
    root: Path, checked: List[_Checked], options: FolderOptions, rule: MaskRule
) -> Tuple[List[_Checked], List[_Checked], List[str]]:
    if options.held_out_share == 1:
        return [], checked, []
    notes = []
    present = {one.record.split for one in checked}
    given = [name for name in (options.held_out_split, "val", "test") if name in present]
    training = [one for one in checked if one.record.split in ("train", None)]
    if given and training:
        held_out = [one for one in checked if one.record.split == given[0]]
        unused = len(checked) - len(training) - len(held_out)
        if unused:
            other = "test" if given[0] == "val" else "val"
            notes.append(f"{unused} {other} image(s) are not used (--set held_out_split={other})")
        if {"train", None} <= present:
            notes.append("images outside the split folders are trained on")
    else:
        candidates = [
            Candidate(one.record.image, one.defect_share > 0, one.image_digest) for one in checked
        ]
        chosen = choose_held_out(candidates, options.held_out_share)
        training = [one for index, one in enumerate(checked) if index not in chosen]
        held_out = [checked[index] for index in sorted(chosen)]
        notes.append(f"no split is given, so about {options.held_out_share:.0%} is held out")
        if any(one.defect_share for one in training) > any(one.defect_share for one in held_out):
            raise DataError(
                f"{root}: all defects are on one image, or on copies or exposures of it, so none "
                "can be held out. Add another, or make train/ and test/ folders."
            )
    if not any(one.defect_share for one in training):
        raise DataError(
            f"{root}: none of the {len(training)} training image(s) has a defect in its mask, so "
            f"there is nothing to learn. In the masks, {rule.describe()}."
        )
    return training, held_out, notes


def _content_notes(checked: Sequence[_Checked], rule: MaskRule) -> List[str]:
    counts = {
        "colour image(s) are read as grey (--set input_channels=3 keeps colour)": sum(
            one.loses_colour for one in checked
        ),
        "16-bit or float image(s) are nearly black at 8 bits: stretch them to the full range": sum(
            one.loses_depth for one in checked
        ),
    }
    notes = [f"{count} {remark}" for remark, count in counts.items() if count]
    coverage = np.mean([one.defect_share for one in checked])
    if coverage > 0.5:
        remedy = {
            "levels": " (--set mask_rule=0-127 takes black for the defect)",
            "numbers": " (--set mask_rule=0 takes 0 for the defect)",
        }.get(rule.kind, "")
        notes.append(f"defects cover {coverage:.0%} of the images: are the masks inverted?{remedy}")
    return notes


def _digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(repr(array.shape).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
