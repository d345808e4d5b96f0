"""Classes: their names, their colours, and their numbers in mask files."""

import functools
import re
import unicodedata
from pathlib import Path
from typing import Dict, Iterable, List, NamedTuple, Optional, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.io.class_names import read_class_names
from gradwire.pipelines.segmentation.mask_rules import MaskRule
from gradwire.pipelines.segmentation.masks import VOC_IGNORE_COLOUR, decode_mask, pack_colours
from gradwire.pipelines.segmentation.samples import IGNORE
from gradwire.text import read_lines

MOST_CLASSES = IGNORE - 1
NAME_FILES = ("labelmap.txt", "class_names.txt", "_classes.csv")

_LONGEST_NAME = 200
_BACKGROUND = re.compile(r"_*(background|bg)_*", re.IGNORECASE)
_IGNORED = re.compile(r"_+ignore_+|ignored?", re.IGNORECASE)
_LABELMAP_LINE = re.compile(
    r"(.*?):\s*(?:([0-9]{1,3}) *, *([0-9]{1,3}) *, *([0-9]{1,3}))?\s*(:.*)?"
)


def clean_name(name: object, place: str) -> str:
    """The same text however a system composes its accents."""
    text = unicodedata.normalize("NFC", " ".join(name.split())) if isinstance(name, str) else ""
    if not 0 < len(text) <= _LONGEST_NAME or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text):
        raise DataError(
            f"{place}: a class needs a name of up to {_LONGEST_NAME} printable characters; got "
            f"{name!r:.60}."
        )
    return text


class Classes:
    """Numbers names from 1 in the order given. Those for background and "ignore" are no classes."""

    def __init__(self, names: Iterable[str], source: Path) -> None:
        self.names = [name for name in dict.fromkeys(names) if _reserved(name) is None]
        if len(self.names) > MOST_CLASSES:
            raise DataError(f"{source}: has {len(self.names):,} classes, and the limit is 254.")
        self._numbers = {name: number for number, name in enumerate(self.names, 1)}

    def number(self, name: str) -> int:
        reserved = _reserved(name)
        return self._numbers[name] if reserved is None else reserved


def _reserved(name: str) -> Optional[int]:
    return 0 if _BACKGROUND.fullmatch(name) else IGNORE if _IGNORED.fullmatch(name) else None


@functools.lru_cache(maxsize=None)
def palette() -> np.ndarray:
    """VOC's colour [256, 3] of each number, whose bits are dealt out to the channels in turn."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    by_channel = np.pad(bits, [(0, 0), (0, 1)]).reshape(256, 3, 3).swapaxes(1, 2)
    return (by_channel @ [128, 64, 32]).astype(np.uint8)


class LabelMap(NamedTuple):
    """What a file of names says of the values and colours in masks."""

    path: Path
    names: List[str]
    by_value: Dict[int, int]
    by_colour: Dict[int, int]
    has_own_colours: bool

    is_bare_list: bool
    """Without numbers, colours or a word for the background, it may not be meant for the masks."""

    def read(self, path: Path, size: Tuple[int, int]) -> np.ndarray:
        mask = decode_mask(path)
        is_by_colour = mask.coloured if mask.indices is None else self.has_own_colours
        if self.has_own_colours and mask.colours is not None and not is_by_colour:
            # Greys among the colours, or numbers that were saved in three channels.
            is_by_colour = set(np.unique(mask.packed_colours())) <= set(self.by_colour)
        if is_by_colour:
            keys, table = mask.packed_colours(), self.by_colour
        else:
            keys, table = mask.grey() if mask.indices is None else mask.indices, self.by_value
        numbers = _looked_up(keys, table)
        if (numbers < 0).any():
            row, column = np.argwhere(numbers < 0)[0]
            key = keys[row, column]
            found = f"colour #{key:06x}" if is_by_colour else f"value {key}"
            raise DataError(
                f"{path}: has the {found} at x={column}, y={row}, which {self.path} does not "
                "name. Add it there, or read the masks without names: --set layout=masks."
            )
        return numbers.astype(np.uint8)


def read_label_map(path: Path, highest: int, is_version_1: bool) -> Optional[LabelMap]:
    """Roboflow's table, CVAT's `name:r,g,b::` lines, or a name on each line.

    `highest` is the masks' greatest number. The first entry that is 0 or black is the background.
    """
    is_table = path.name.casefold() == NAME_FILES[2]
    if is_table:
        table = read_class_names(path, needs_numbers=True)
        names = {value: clean_name(table[value], f"{path}, {value}") for value in sorted(table)}
        colours: Dict[int, int] = {}
    else:
        entries = _entries(path)
        # LabelMe counts a first "ignore", above its background, as -1.
        first, second, *_ = [*(_reserved(name) for name, _ in entries[:2]), None, None]
        if first == IGNORE and (second == 0 or is_version_1):
            entries.append(entries.pop(0))
        names = {value: name for value, (name, _) in enumerate(entries)}
        colours = {value: own for value, (_, own) in enumerate(entries) if own is not None}
    is_bare_list = not (is_table or colours or _reserved(names.get(0, "")) == 0)
    if not names or is_bare_list and is_version_1:
        return None
    if is_bare_list and highest == len(names):  # It can only count from 1.
        names = {value + 1: name for value, name in names.items()}
    usual = dict(enumerate(pack_colours(palette()).tolist()))
    shown = {value: colours.get(value, usual.get(value)) for value in names}
    black = next((value for value in names if shown[value] == 0), None)
    # Further down, black may be a class that is drawn on a background of another colour.
    has_background = 0 in map(_reserved, names.values())
    if black is not None and (black == 0 or not has_background) and not is_version_1:
        names[black] = "background"
    classes = Classes(names.values(), path)
    by_value = {0: 0, IGNORE: IGNORE, 65535: IGNORE}
    by_colour = {0: 0, int(pack_colours(np.array(VOC_IGNORE_COLOUR))): IGNORE}
    owners: Dict[int, str] = {}
    for value, name in names.items():
        number, colour = classes.number(name), shown[value]
        if value or is_version_1:
            by_value[value] = number
        if colour is not None:
            if classes.number(owners.setdefault(colour, name)) != number:
                raise DataError(f"{path}: {owners[colour]} and {name} have the same colour.")
            by_colour[colour] = number
    return LabelMap(path, classes.names, by_value, by_colour, bool(colours), is_bare_list)


def _entries(path: Path) -> List[Tuple[str, Optional[int]]]:
    entries, is_cvat = [], path.name.casefold() == NAME_FILES[0]
    for place, line in read_lines(path).items():
        if line.lstrip().startswith("#"):
            continue
        match = _LABELMAP_LINE.fullmatch(line.strip()) if is_cvat else None
        is_sound = match and (
            max(map(int, match.groups()[1:4])) <= 255 if match[2] else ":" not in match[1]
        )
        if is_cvat and ":" in line and not is_sound:
            raise DataError(f"{place}: expected name:red,green,blue::, with each up to 255.")
        colour = (
            int(pack_colours(np.array(match.groups()[1:4], int))) if match and match[2] else None
        )
        entries.append((clean_name(match[1] if match else line, place), colour))
    return entries


def kinds_in(path: Path, rule: MaskRule) -> List[int]:
    """The values or colours of a mask's defects."""
    return list(np.unique(rule.kinds(path)[0][rule.read(path) > 0]))


def read_kinds(
    rule: MaskRule, numbers: Dict[int, int], path: Path, size: Tuple[int, int]
) -> np.ndarray:
    """The class numbers of a mask whose classes have no names."""
    kinds, ignored = rule.kinds(path)
    found = np.where(rule.read(path) > 0, _looked_up(kinds, numbers), 0)
    return np.where(ignored, IGNORE, found).astype(np.uint8)


def _looked_up(keys: np.ndarray, table: Dict[int, int]) -> np.ndarray:
    """-1 for a key that the table lacks."""
    known = np.array(sorted(table))
    places = np.searchsorted(known, keys).clip(max=len(known) - 1)
    values = np.array([table[key] for key in known], np.int16)
    return np.where(known[places] == keys, values[places], -1)
