"""How a folder's records become masks: as levels, or as class numbers."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple, TypeVar

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.conventions import NEW_JOB, Conventions
from gradwire.pipelines.segmentation import classes
from gradwire.pipelines.segmentation.annotations.folder import Folder, folded
from gradwire.pipelines.segmentation.layouts import MASKS
from gradwire.pipelines.segmentation.mask_rules import AUTO, MaskRule, choose_rule
from gradwire.pipelines.segmentation.masks import MaskSurvey, survey_mask
from gradwire.pipelines.segmentation.samples import IGNORE, FolderLayout, ImageFiles

_MOST_UNNAMED_CLASSES = 32  # More values than that number objects, and not classes.
_ONE_CLASS = "defect"
_MOST_CHECKING_THREADS = 4
_FILES_PER_ROUND = 32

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
    layout: str = AUTO
    fills_boxes: bool = False

    classes: str = "named"
    """Which to tell apart: `named`, `all` or `merged`."""

    known_classes: Sequence[str] = ()
    """A trained model's, which keep their numbers."""

    validation_share: Optional[float] = 0.0
    """Of the training images, unless the data has both `val` and `test`. None is the usual one."""

    conventions: Conventions = NEW_JOB

    keeps_ignore: bool = False
    """Whether masks without names become numbers if they mark "ignore", as levels cannot."""


class Reading(NamedTuple):
    """How records become masks: as levels by `rule`, or with `class_names` by their painters."""

    records: List[ImageFiles]
    description: str
    rule: MaskRule = MaskRule("levels")
    class_names: Sequence[str] = ()
    renumbering: Optional[np.ndarray] = None

    def mask(self, record: ImageFiles, image: np.ndarray) -> np.ndarray:
        height, width = image.shape[:2]
        if record.paint:
            mask = record.paint((height, width))
        elif record.mask:
            mask = self.rule.read(record.mask)
        else:
            return np.zeros((height, width), np.uint8)
        if mask.shape != (height, width):
            turned = " Images are turned upright by their EXIF tag, and masks must match that."
            hint = turned if mask.shape == (width, height) else ""
            raise DataError(
                f"{record.mask}: is {mask.shape[1]} x {mask.shape[0]} pixels, but its image "
                f"{record.image} is {width} x {height}.{hint}"
            )
        return mask if self.renumbering is None else self.renumbering[mask]


def choose_reading(folder: Folder, layout: FolderLayout, options: FolderOptions) -> Reading:
    return _renumbered(_reading_of(folder, layout, options), options, folder.root)


def _reading_of(folder: Folder, layout: FolderLayout, options: FolderOptions) -> Reading:
    if any(record.paint for record in layout.records):
        return Reading(layout.records, "", class_names=layout.class_names or [_ONE_CLASS])
    surveys = _read_masks(survey_mask, layout.records, folder.bad)
    records, masks = list(surveys), list(filter(None, surveys.values()))
    is_lossless = not any(mask.lossy for mask in masks)
    is_binary = not any(mask.coloured or mask.edges.inner for mask in masks)
    wanted = classes.NAME_FILES[:2] if folder.is_version_1 else classes.NAME_FILES
    files = [path for path in folder.others if folded(path.name) in wanted]
    unused = ""
    may_name = options.layout != MASKS and options.mask_rule == AUTO
    if files and may_name and is_lossless and not is_binary:
        label_map = _one_label_map(files, masks, folder.is_version_1)
        if label_map and _suits(label_map, records):
            description = f"masks: named by {label_map.path.name}"
            return Reading(
                _painted(records, label_map.read), description, class_names=label_map.names
            )
        unused = f"; {files[0].name} is not used, since it does not fit the masks"
    rule = choose_rule(folder.root, masks, options.mask_rule)
    is_hard = rule.kind in ("numbers", "colours") and is_lossless and not rule.soft
    is_named = options.classes == "named"
    has_ignore = options.keeps_ignore and rule.ignored and len(options.known_classes) < 2
    if not is_hard or is_named and not has_ignore:
        return Reading(records, f"masks: {rule.describe()}{unused}", rule)
    found = _read_masks(lambda mask: classes.kinds_in(mask, rule), records, folder.bad)
    kinds = sorted({kind for each in found.values() for kind in each or ()})
    names = [f"#{kind:06x}" if rule.kind == "colours" else str(kind) for kind in kinds]
    numbers = {-1: 0, **{kind: number for number, kind in enumerate(kinds, 1)}}
    has_one_kind = max(len(kinds), len(options.known_classes)) == 1
    if is_named or has_one_kind or not 0 < len(kinds) <= _MOST_UNNAMED_CLASSES:
        names, numbers = [_ONE_CLASS], {kind: min(number, 1) for kind, number in numbers.items()}
    painted = _painted(list(found), functools.partial(classes.read_kinds, rule, numbers))
    return Reading(painted, f"masks: {rule.describe(True)}{unused}", rule, names)


def _one_label_map(
    files: Sequence[Path], masks: Sequence[MaskSurvey], is_version_1: bool
) -> Optional[classes.LabelMap]:
    """CVAT's, which has the colours, wins over plain names."""
    name = min((folded(file.name) for file in files), key=classes.NAME_FILES.index)
    first, *others = [file for file in files if folded(file.name) == name]
    numbers = np.concatenate([one.values if one.indices is None else one.indices for one in masks])
    highest = int(numbers[numbers < IGNORE].max(initial=0))
    label_map = classes.read_label_map(first, highest, is_version_1)
    for other in others:
        other_map = classes.read_label_map(other, highest, is_version_1)
        if (other_map or ())[1:] != (label_map or ())[1:]:
            raise DataError(f"{first} and {other}: name other classes. Make them the same.")
    return label_map


def _suits(label_map: classes.LabelMap, records: Sequence[ImageFiles]) -> bool:
    """With one class there is nothing to confuse, so masks in other colours can follow a rule."""
    if not label_map.names or len(label_map.names) > 1 and not label_map.is_bare_list:
        return bool(label_map.names)
    misfits = BadRecords(skip=True)
    _read_masks(lambda mask: label_map.read(mask, (0, 0)).size, records, misfits)
    return not misfits.messages


def _painted(records: Sequence[ImageFiles], read: Callable[..., np.ndarray]) -> List[ImageFiles]:
    return [
        one._replace(paint=functools.partial(read, one.mask)) if one.mask else one
        for one in records
    ]


def _renumbered(reading: Reading, options: FolderOptions, root: Path) -> Reading:
    """As the model numbers its classes. One of a single class takes them all for that."""
    names, known = list(reading.class_names), list(options.known_classes)
    if names and (options.classes == "merged" or len(known) == 1):
        known = known or [_ONE_CLASS]
        names = known * len(names)
    wanted = classes.Classes(known + names, root).names
    if not names or wanted == list(reading.class_names):
        return reading
    renumbering = np.arange(256, dtype=np.uint8)
    renumbering[1 : len(names) + 1] = [wanted.index(name) + 1 for name in names]
    return reading._replace(class_names=wanted, renumbering=renumbering)


def _read_masks(
    read: Callable[[Path], _Result], records: Sequence[ImageFiles], bad: BadRecords
) -> Dict[ImageFiles, Optional[_Result]]:
    return dict(read_each(lambda one: read(one.mask) if one.mask else None, records, bad))


def read_each(
    read: Callable[[ImageFiles], _Result], records: Sequence[ImageFiles], bad: BadRecords
) -> Iterator[Tuple[ImageFiles, _Result]]:
    """Reads the records in threads, and reports those that are bad."""
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_CHECKING_THREADS)) as pool:
        # In rounds, so that an error or Ctrl-C does not wait for all the remaining files.
        for start in range(0, len(records), _FILES_PER_ROUND):
            some = records[start : start + _FILES_PER_ROUND]
            for record, future in [(record, pool.submit(read, record)) for record in some]:
                with bad.reporting(record.listed_at):
                    yield record, future.result()
