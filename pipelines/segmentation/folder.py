"""Opens a folder of labelled images: recognises the layout, checks every file, and splits it."""

import functools
import hashlib
from pathlib import Path
from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.io import image_files
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.conventions import Conventions, extent_of
from gradwire.pipelines.segmentation.annotations.folder import Folder
from gradwire.pipelines.segmentation.holdout import Photograph, choose_held_out, original_of
from gradwire.pipelines.segmentation.layouts import AUTO, files_of, find_layout, layout_of
from gradwire.pipelines.segmentation.reading import (
    FolderOptions,
    Reading,
    choose_reading,
    read_each,
)
from gradwire.pipelines.segmentation.samples import (
    DEFECT_LEVEL,
    IGNORE,
    ImageFiles,
    Pair,
    Sample,
    SegmentationSet,
    cached_pair,
    describe_split,
    usual_validation_share,
)

_LISTED_CLASSES = 8


class _CheckedImage(NamedTuple):
    record: ImageFiles
    defect_share: float
    image_digest: str
    mask_digest: str
    loses_colour: bool
    extent: Optional[np.ndarray]
    """Of a deep image's values."""


def open_folder(path: Path, options: FolderOptions) -> SegmentationSet:
    """Reads every file, so that training meets no bad one. Keeps none of their pixels."""
    bad, is_version_1 = BadRecords(options.skip_bad_records), options.conventions.is_version_1
    with image_files.quiet_decoders():
        root, listing = files_of(path, is_version_1)
        folder = Folder(
            root, listing, bad, options.missing_mask_is_clean, options.fills_boxes, is_version_1
        )
        is_chosen = options.layout != AUTO or is_version_1
        layout = find_layout(folder, options.layout if is_chosen else layout_of(path))
        reading = choose_reading(folder, layout, options)
        check = functools.partial(_check, options=options, reading=reading)
        checked = [one for _, one in read_each(check, reading.records, bad)]
    if not checked:
        first = f" The first: {bad.messages[0]}" if bad.messages else ""
        raise DataError(f"{root}: no record can be read.{first}")
    *parts, split_notes = _split(root, checked, options, reading)
    names = reading.class_names
    extents = [
        [one.extent for one in part if one.extent is not None] for part in (parts[0], checked)
    ]
    conventions = options.conventions.settled(lambda: extents[0] or extents[1])

    def sample(one: _CheckedImage) -> Sample:
        read = functools.partial(_read_pair, one.record, options.channels, reading, conventions)
        key = one.image_digest, one.mask_digest, options.channels, conventions
        load = functools.partial(cached_pair, read, *key)
        name = one.record.image.relative_to(root).as_posix()
        return Sample(name, one.defect_share > 0, load, is_numbered=bool(names))

    training, held_out, validation = (list(map(sample, part)) for part in parts)
    remarks = [
        f"{layout.name}: {describe_split(training, held_out, validation)}",
        *filter(None, [reading.description, _describe_classes(names)]),
        *split_notes,
        *layout.notes,
        *conventions.notes(),
        *_content_notes(checked, reading),
    ]
    digests = [[one.image_digest + one.mask_digest for one in part] for part in parts]
    fingerprint = hashlib.sha256(repr(digests if validation else digests[:2]).encode()).hexdigest()
    return SegmentationSet(
        training=training,
        held_out=held_out,
        description="; ".join(remarks),
        fingerprint=fingerprint,
        skipped=bad.messages,
        validation=validation,
        class_names=names,
        loses_colour=any(one.loses_colour for one in checked),
        conventions=conventions,
    )


def _describe_classes(names: Sequence[str]) -> str:
    more = ", ..." if len(names) > _LISTED_CLASSES else ""
    return f"{len(names)} class(es): {', '.join(names[:_LISTED_CLASSES])}{more}" if names else ""


def _read_pair(
    record: ImageFiles, channels: int, reading: Reading, conventions: Conventions
) -> Pair:
    image = conventions.read(record.image, record.embedded() if record.embedded else None, channels)
    return image, reading.mask(record, image)


def _check(record: ImageFiles, options: FolderOptions, reading: Reading) -> _CheckedImage:
    path, content = record.image, record.embedded() if record.embedded else None
    values = None if options.conventions.is_version_1 else image_files.own_values(path, content)
    if values is None:
        opened = image_files.open_image(path, content)
        image, extent = image_files.image_pixels(opened, options.channels, path), None
        may_lose_colour = options.channels == 1 and opened.mode not in ("1", "L", "LA")
        colours = image_files.image_pixels(opened, 3, path) if may_lose_colour else None
        loses_colour = colours is not None and bool((colours != image).any())
    else:  # Its own values, since the range is known only when all have been seen.
        image, extent = values, extent_of(values)
        loses_colour = options.channels == 1 and bool(values.ptp(axis=2).any())
    mask = reading.mask(record, image)
    defect = (mask != 0) & (mask != IGNORE) if reading.class_names else mask >= DEFECT_LEVEL
    defect_share = np.count_nonzero(defect) / mask.size
    if record.listed_at and record.mask and not defect_share:
        raise DataError(f"the image is flagged as defective, but {record.mask} is empty.")
    return _CheckedImage(record, defect_share, _digest(image), _digest(mask), loses_colour, extent)


def _split(
    root: Path, checked: List[_CheckedImage], options: FolderOptions, reading: Reading
) -> Tuple[List[_CheckedImage], List[_CheckedImage], List[_CheckedImage], List[str]]:
    """The training, held-out and validation images, and notes."""
    if options.held_out_share == 1:
        return [], checked, [], []
    validation: List[_CheckedImage] = []
    notes, share = [], options.validation_share
    present = {one.record.split for one in checked}
    given = [name for name in (options.held_out_split, "val", "test") if name in present]
    training = [one for one in checked if one.record.split in ("train", None)]
    if given and training:
        held_out = [one for one in checked if one.record.split == given[0]]
        other = "test" if given[0] == "val" else "val"
        rest = [one for one in checked if one.record.split == other]
        is_wanted = other == "val" if share is None else share > 0  # A test set stays unseen.
        if is_wanted and any(one.defect_share for one in rest):
            validation = rest
        elif rest:
            notes.append(
                f"{len(rest)} {other} image(s) are not used (--set held_out_split={other})"
            )
        if {"train", None} <= present:
            notes.append("images outside the split folders are trained on")
    else:
        training, held_out = _divided(checked, options.held_out_share, options.conventions)
        notes.append(f"no split is given, so about {options.held_out_share:.0%} is held out")
        if any(one.defect_share for one in training) > any(one.defect_share for one in held_out):
            raise DataError(
                f"{root}: all defects are on one image, or on versions or exposures of it, so none "
                "can be held out. Add another, or make train/ and test/ folders."
            )
    if not any(one.defect_share for one in training):
        rule = "" if reading.class_names else f" In the masks, {reading.rule.describe()}."
        raise DataError(
            f"{root}: none of the {len(training)} training image(s) has a defect in its mask, so "
            f"there is nothing to learn.{rule}"
        )
    if share is None:
        share = usual_validation_share(sum(one.defect_share > 0 for one in training))
    if share and not validation:
        kept, validation = _divided(training, share, options.conventions)
        is_possible = any(one.defect_share for one in validation)
        training, validation = (kept, validation) if is_possible else (training, [])
    return training, held_out, validation, notes


def _divided(
    checked: List[_CheckedImage], share: float, conventions: Conventions
) -> Tuple[List[_CheckedImage], List[_CheckedImage]]:
    candidates = []
    for one in checked:
        original = None if conventions.is_version_1 else original_of(one.record.image.name)
        candidates.append(
            Photograph(one.record.image, one.defect_share > 0, one.image_digest, original)
        )
    chosen = choose_held_out(candidates, share)
    kept = [one for index, one in enumerate(checked) if index not in chosen]
    return kept, [checked[index] for index in sorted(chosen)]


def _content_notes(checked: Sequence[_CheckedImage], reading: Reading) -> List[str]:
    notes, coloured = [], sum(one.loses_colour for one in checked)
    if coloured:
        notes.append(
            f"{coloured} colour image(s) are read as grey (--set input_channels=3 keeps colour)"
        )
    coverage = np.mean([one.defect_share for one in checked])
    if coverage > 0.5 and not reading.class_names:
        remedy = {
            "levels": " (--set mask_rule=0-127 takes black for the defect)",
            "numbers": " (--set mask_rule=0 takes 0 for the defect)",
        }.get(reading.rule.kind, "")
        notes.append(f"defects cover {coverage:.0%} of the images: are the masks inverted?{remedy}")
    return notes


def _digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(repr(array.shape).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
