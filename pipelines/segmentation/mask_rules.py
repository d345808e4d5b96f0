"""The one rule by which all the masks of a data set become levels from 0 to 255.

No single file shows its convention: 255 is the defect in one data set and "ignore" in the next. So
the rule is chosen from a survey of them all, and where two fit, the user is asked.
"""

import re
from pathlib import Path
from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from gradwire.errors import DataError, UsageError
from gradwire.pipelines.segmentation.masks import (
    GREY_CREAM,
    JPEG_NOISE,
    MARKS,
    VOC_IGNORE,
    Edges,
    Mask,
    MaskSurvey,
    decode_mask,
)
from gradwire.pipelines.segmentation.samples import DEFECT_LEVEL

AUTO = "auto"

_NAMED_RULES = ("levels", "colours", "opacity")
_LARGEST_NUMBER = 65535
_LARGEST_CLASS_NUMBER = 32
_OFF_WHITE = range(192, 255)
_MOST_HARD_LEVELS = 4
_LEAST_BACKGROUND_SHARE = 0.1
_MOST_DIM_SHARE = 0.02
_LISTED_VALUES = 8

_Ranges = Tuple[Tuple[int, int], ...]


class MaskRule(NamedTuple):
    kind: str
    """One of `_NAMED_RULES`, or `numbers`."""

    soft: bool = False
    """Whether colours or opacities fade out, and so are not defects down to the last pixel."""

    numbers: _Ranges = ((1, _LARGEST_NUMBER),)
    by_palette: bool = False
    ignored: Optional[str] = None

    deep_white: int = 255
    """White in 16-bit masks, which often hold 8-bit values."""

    black: int = 0
    """The level of an empty mask."""

    def describe(self, leaves_out_ignored: bool = False) -> str:
        number = "palette entry" if self.by_palette else "value"
        listed = ",".join(f"{low}-{high}" if low < high else str(low) for low, high in self.numbers)
        is_any = self.numbers == ((1, _LARGEST_NUMBER),)
        defect = {
            "levels": "a level from half of white up",
            "colours": "every colour but black",
            "opacity": "whatever is painted on the transparency",
            "numbers": f"every {number} but 0" if is_any else f"a {number} of {listed}",
        }[self.kind]
        ignored = f', except {self.ignored} ("ignore")'
        ignored += "" if leaves_out_ignored else ", which counts as background"
        return f"{defect} is a defect{ignored if self.ignored else ''}"

    def read(self, path: Path) -> np.ndarray:
        """uint8 [height, width], where 255 is a defect and soft edges are kept."""
        mask = decode_mask(path)
        if self.kind == "levels":
            return self._levels(mask.grey(), path)
        if self.kind == "opacity":
            paint = mask.grey() if mask.alpha is None else mask.alpha
            if self.soft or mask.lossy:
                return self._levels(paint, path)
            defect = paint > 0
        elif self.kind == "numbers":
            defect = self._numbered(mask, path)
        elif self.soft and mask.transparent:
            return self._levels(np.where(mask.black_paint(), 0, mask.alpha), path)
        elif self.soft or mask.lossy:
            brightest = mask.levels.max()
            defect = (mask.levels > brightest // 2) & (brightest > JPEG_NOISE)
        else:
            defect = mask.levels > 0
        if self.ignored:
            defect &= ~mask.marked(self.ignored, self.by_palette)
        return defect.astype(np.uint8) * np.uint8(255)

    def kinds(self, path: Path) -> Tuple[np.ndarray, np.ndarray]:
        """Under a hard rule: each pixel's number or packed colour, and where it is ignored."""
        mask = decode_mask(path)
        if self.kind == "colours":
            kinds = mask.packed_colours()
        else:
            has_palette = self.by_palette and mask.indices is not None
            kinds = np.asarray(mask.indices if has_palette else mask.grey()).astype(np.int32)
        mark = self.ignored or ("255" if self.numbers == ((1, 254),) else None)
        return kinds, mask.marked(mark, self.by_palette) if mark else np.zeros(kinds.shape, bool)

    def _levels(self, values: np.ndarray, path: Path) -> np.ndarray:
        if values.dtype != np.uint8:
            white = 1 if values.dtype.kind == "f" else self.deep_white
            values = np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
        if self.black < values.max() < DEFECT_LEVEL:
            raise DataError(
                f"{path}: no pixel of this mask reaches half of white (the highest is "
                f"{values.max()} of 255), yet it is not empty. Save it as a PNG with 0 and 255."
            )
        return values

    def _numbered(self, mask: Mask, path: Path) -> np.ndarray:
        values = mask.indices if self.by_palette else None
        if values is None:
            if mask.coloured:
                raise DataError(f"{path}: has colours and no palette, so it holds no numbers.")
            values = mask.grey()
        if values.dtype.kind == "f" and (values % 1).any():
            values = np.rint(values * 255)
        return np.any([(low <= values) & (values <= high) for low, high in self.numbers], axis=0)


def check_setting(setting: str) -> None:
    if setting not in (AUTO, *_NAMED_RULES):
        _ranges(setting)


def choose_rule(root: Path, masks: Sequence[MaskSurvey], setting: str = AUTO) -> MaskRule:
    """The rule that `setting` names or, for `auto`, the only one that fits all the masks."""
    deep = [mask for mask in masks if mask.dtype == np.uint16]
    rule = MaskRule(
        "levels",
        soft=_are_soft([mask for mask in masks if not mask.lossy]),
        by_palette=any(mask.coloured for mask in masks),
        deep_white=65535 if any(mask.values[-1] > 255 for mask in deep) else 255,
    )
    if setting in ("levels", "opacity"):
        return rule._replace(kind=setting)
    if setting not in (AUTO, "colours"):
        return rule._replace(kind="numbers", numbers=_ranges(setting))
    if setting == "colours":
        return _colour_rule(root, masks, rule._replace(kind="colours"))
    if not any(mask.has_ink for mask in masks):
        return rule._replace(kind="opacity") if any(mask.transparent for mask in masks) else rule
    for mask in masks:
        if mask.has_black_paint and (rule.by_palette or not mask.has_ink):
            raise _question(
                root,
                f"{mask.path} has both opaque black and transparency",
                ("opacity", "all that is painted is a defect, black too"),
                ("colours", "black is background"),
            )
    if rule.by_palette:
        return _colour_rule(root, masks, rule._replace(kind=_background(root, masks)))
    return _grey_rule(root, masks, rule)


def _grey_rule(root: Path, masks: Sequence[MaskSurvey], rule: MaskRule) -> MaskRule:
    values = _union([mask.values for mask in masks])
    mark, edges = _mark(masks)
    has_two_whites = {255, 65535} <= {mask.values[-1] for mask in masks if mask.dtype == np.uint16}
    if not has_two_whites and not any(mask.edges.inner or len(mask.values) > 2 for mask in masks):
        return rule  # Black and white.
    held = f"the masks hold the values {_listed(values)}"
    inner = [value for value in values if value and str(value) != mark]
    is_lossy = any(mask.lossy and mask.has_ink for mask in masks)
    has_fractions = any(mask.dtype.kind == "f" and mask.values[-1] > 1 for mask in masks)
    is_soft = _total(masks).are_soft and values[-1] > _LARGEST_CLASS_NUMBER
    if is_lossy or has_fractions or is_soft:
        odd = _with_dim_regions(masks)
        if odd:
            raise DataError(
                f"{root}: the masks have soft edges or JPEG noise, but {odd.path} also has a "
                "region that is darker than half of white. If such regions are background, add "
                "--set mask_rule=levels. If they are objects, save the masks as PNGs without "
                "smoothing."
            )
        return rule
    if _are_dark_and_light(masks, values):
        return rule._replace(black=values[0])
    if _black_share(masks) < _LEAST_BACKGROUND_SHARE and len(values) - (values[0] == 0) > 1:
        raise DataError(
            f"{root}: {held}, and 0 is too rare to be their background. Name those that are "
            "defects with --set mask_rule=VALUES, which takes numbers and ranges such as 2,5-7."
        )
    if all(value in _OFF_WHITE for value in inner) and inner and not edges.are_outlined:
        return rule
    rule = rule._replace(kind="numbers")
    if mark is None or not inner:
        return rule
    # If the mark is alone in most of its files, it may be the object of another convention.
    is_alone = [not mask.edges.inner for mask in masks if mask.mark == mark]
    if edges.are_outlined and 2 * sum(is_alone) <= len(is_alone):
        return rule._replace(ignored=mark)
    if mark == GREY_CREAM and not edges.are_outlined or {int(mark) - 1, int(mark) - 2} <= {*values}:
        return rule  # It is a number like the others.
    below = f"1-{int(mark) - 1}"
    above = f",{int(mark) + 1}-{values[-1]}" if values[-1] > int(mark) else ""
    example = next(mask.path for mask in masks if mask.mark == mark)
    raise _question(
        root,
        f"{held}, and {mark} (as in {example}) is no outline of the others",
        (below + above, f'{mark} means "ignore"'),
        (f"1-{values[-1]}", "every value but 0 is a defect"),
        (mark, f"only {mark} is"),
    )


def _are_dark_and_light(masks: Sequence[MaskSurvey], values: Sequence[int]) -> bool:
    """Whether there are just two greys, such as video's 16 and 235, and the dark one prevails."""
    is_pair = len(values) == 2 and 0 < values[0] <= JPEG_NOISE and _OFF_WHITE[0] <= values[1] <= 255
    is_pair = is_pair and all(mask.dtype == np.uint8 for mask in masks)
    return is_pair and 2 * sum(mask.bright for mask in masks) < sum(mask.pixels for mask in masks)


def _background(root: Path, masks: Sequence[MaskSurvey]) -> str:
    """`colours` if the background is black, and `numbers` if it is the palette's first entry."""
    black = _black_share(masks)
    firsts = {mask.first_colour for mask in masks} - {None}
    are_indexed = all(mask.indices is not None for mask in masks) and len(firsts) == 1
    if are_indexed and firsts != {(0, 0, 0)} and black < 0.5:
        if not black:
            return "numbers"
        if not any(mask.transparent for mask in masks):
            raise _question(
                root,
                "the masks use black, but their palette starts with another colour",
                ("colours", "black is the background"),
                ("1-254", "the first colour is"),
            )
    if black < _LEAST_BACKGROUND_SHARE and firsts != {(0, 0, 0)}:
        remedy = ", or add --set mask_rule=colours if all the rest is defective" if black else ""
        raise DataError(
            f"{root}: coloured masks need a black background, but {black:.0%} of their pixels are "
            f"black. Save them with one{remedy}."
        )
    return "colours"


def _colour_rule(root: Path, masks: Sequence[MaskSurvey], rule: MaskRule) -> MaskRule:
    rule = rule._replace(soft=rule.soft and rule.kind == "colours")
    odd = _with_dim_regions([mask for mask in masks if rule.soft or mask.lossy])
    if odd:
        raise DataError(
            f"{odd.path}: has soft edges or JPEG noise, from which its darker colours cannot be "
            "told. Save the masks as PNGs without smoothing."
        )
    mark, edges = _mark([mask for mask in masks if mask.coloured])
    if mark is None or rule.soft or not any(mask.edges.inner for mask in masks):
        return rule
    if mark == VOC_IGNORE or (edges.are_outlined and rule.kind == "colours"):
        return rule._replace(ignored=mark)
    entries = _union([mask.indices for mask in masks if mask.indices is not None])
    if 255 in entries and 254 not in entries and len(entries) > 2:
        raise _question(
            root,
            f"the masks use the palette entries {_listed(entries)}, and 255 may be no object",
            ("1-254", '255 means "ignore"'),
            ("1-255", "it is a defect too"),
        )
    return rule


def _are_soft(masks: Sequence[MaskSurvey]) -> bool:
    shades = _union([mask.values for mask in masks])
    return len(shades) > _MOST_HARD_LEVELS and _total(masks).are_soft


def _with_dim_regions(masks: Sequence[MaskSurvey]) -> Optional[MaskSurvey]:
    """A mask whose objects would be lost if only its bright pixels counted."""
    for mask in masks:
        is_outlined = mask.edges.are_outlined and not mask.edges.are_soft and not mask.lossy
        if mask.bright and (is_outlined or mask.dim > _MOST_DIM_SHARE * mask.bright):
            return mask
    return None


def _mark(masks: Sequence[MaskSurvey]) -> Tuple[Optional[str], Edges]:
    """What may stand for "ignore", and how it lies among the objects."""
    present = {mask.mark for mask in masks}
    mark = next((mark for mark in MARKS if mark in present), None)
    return mark, _total([mask for mask in masks if mask.mark == mark and mask.edges.inner])


def _total(masks: Sequence[MaskSurvey]) -> Edges:
    return Edges(*map(sum, zip(*(mask.edges for mask in masks))))


def _black_share(masks: Sequence[MaskSurvey]) -> float:
    return sum(mask.black for mask in masks) / sum(mask.pixels for mask in masks)


def _union(arrays: Sequence[np.ndarray]) -> List[int]:
    return sorted({value for array in arrays for value in array.tolist()})


def _listed(values: Sequence[int]) -> str:
    if len(values) > _LISTED_VALUES:
        return f"{_listed(values[: _LISTED_VALUES - 1])}, ... {values[-1]}"
    return ", ".join(map(str, values))


def _question(root: Path, finding: str, *answers: Tuple[str, str]) -> DataError:
    choices = "; ".join(f"--set mask_rule={setting} if {meaning}" for setting, meaning in answers)
    return DataError(f"{root}: {finding}, so there is more than one reading. Add {choices}.")


def _ranges(setting: str) -> _Ranges:
    found = [re.fullmatch(r" *([0-9]+)(?:-([0-9]+))? *", part) for part in str(setting).split(",")]
    ranges = tuple((int(one[1]), int(one[2] or one[1])) for one in found if one)
    if len(ranges) < len(found) or not all(low <= high <= _LARGEST_NUMBER for low, high in ranges):
        raise UsageError(
            f"mask_rule must be {AUTO}, {', '.join(_NAMED_RULES)}, or the values that are defects, "
            f"such as 1-254 or 5,15, up to {_LARGEST_NUMBER}; got {setting!r}."
        )
    return ranges
