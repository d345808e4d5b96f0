"""What the readers share: the folder's files, and finding the image that an annotation names."""

import collections
import itertools
import json
import os
import unicodedata
from pathlib import Path, PureWindowsPath
from typing import Any, Dict, Iterable, List, Optional, Tuple

from gradwire.errors import DataError
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.image_files import Listing
from gradwire.pipelines.segmentation.pairing import innermost_split
from gradwire.pipelines.segmentation.samples import ImageFiles
from gradwire.text import MIB, read_text

LARGEST_JSON = 512 * MIB
_LISTED_FOLDERS = 5

_Parts = Tuple[str, ...]


class Folder:
    """Only its own files are ever read, whatever paths an annotation holds."""

    def __init__(
        self,
        root: Path,
        listing: Listing,
        bad: BadRecords,
        missing_mask_is_clean: bool = False,
        fills_boxes: bool = False,
        is_version_1: bool = False,
    ) -> None:
        self.root, self.images, self.others, self.bad = root, listing.images, listing.others, bad
        self.missing_mask_is_clean, self.fills_boxes = missing_mask_is_clean, fills_boxes
        self.is_version_1 = is_version_1
        self.under: Dict[Path, List[Path]] = {}
        """The images at any depth in each folder that has some."""
        self._by_end: Dict[_Parts, List[Path]] = {}
        self._by_place: Dict[_Parts, Dict[Tuple[Optional[str], Path], List[Path]]] = {}
        self._homes = {_folded_parts(path.parent) for path in self.images}
        for path in self.images:
            for parent in itertools.islice(path.parents, len(path.parts) - len(root.parts)):
                self.under.setdefault(parent, []).append(path)
            parts = _folded_parts(path)
            for start in range(len(parts)):
                self._by_end.setdefault(parts[start:], []).append(path)

    def with_suffix(self, *suffixes: str) -> List[Path]:
        return [path for path in self.others if path.suffix.casefold() in suffixes]

    def split_of(self, path: Path) -> Optional[str]:
        return innermost_split(path.relative_to(self.root))

    def find_image(self, place: str, name: str, near: Path, split: Optional[str]) -> Optional[Path]:
        """The image that the file `near` names at `place`. Its folders may be another machine's."""
        parts = PureWindowsPath(name).parts  # Takes either kind of slash.
        if not parts:
            return None
        exact = _folded_parts(near.parent.joinpath(*parts))
        # Where the named folder is here, a namesake elsewhere is another picture.
        named = [exact, _folded_parts(self.root.joinpath(*parts))] if parts[1:] else [exact]
        named = [one for one in dict.fromkeys(named) if one[:-1] in self._homes]
        found = [path for one in named for path in self._by_end.get(one, ())]
        if named and not found and not self.is_version_1:  # Or some were moved into `images`.
            found = self._by_end.get(_folded_parts(near.parent.joinpath("images", *parts)), [])
        if not found and not (named and (parts[1:] or self.split_of(near))):
            ends = (tuple(map(folded, parts[start:])) for start in range(len(parts)))
            end = next((end for end in ends if end in self._by_end), None)
            found = self._nearest(end, near, split) if end else []
        found = [path for path in found if _folded_parts(path) == exact] or found
        found = [path for path in found if path.name == parts[-1]] or found
        if len(found) > 1:
            raise DataError(f"{place}: {name} may be {found[0]} or {found[1]}.")
        return found[0] if found else None

    def _nearest(self, end: _Parts, near: Path, split: Optional[str]) -> List[Path]:
        """Of the images with this end, those of the split, and of them the closest to `near`."""
        if end not in self._by_place:
            self._by_place[end] = collections.defaultdict(list)
            for path in self._by_end[end]:
                for place in itertools.product({self.split_of(path), None}, path.parents):
                    self._by_place[end][place].append(path)
        places = itertools.product([split, None], near.parents)
        return next(filter(None, map(self._by_place[end].get, places)), [])

    def without_annotation(self, images: Iterable[Path], lacking: str) -> List[ImageFiles]:
        """Clean images, if the user says that they are."""
        if self.missing_mask_is_clean:
            return [ImageFiles(image, None, self.split_of(image)) for image in images]
        for image in images:
            self.bad.report(
                f"{image}: has no {lacking}. If every image without one was inspected and is free "
                "of defects, add --set missing_mask=clean."
            )
        return []

    def unused(self, used: Iterable[Path]) -> List[str]:
        """A note on the other images: a whole folder by its name, and part of one by a count."""
        taken = set(used)
        homes = {path.parent for path in taken}
        left = collections.Counter(path.parent for path in self.images if path not in taken)
        names = sorted(
            (f"{count} image(s) in " if home in homes else "") + f"{home.relative_to(self.root)}/"
            for home, count in left.items()
        )
        more = f" and {len(names) - _LISTED_FOLDERS} more" if len(names) > _LISTED_FOLDERS else ""
        return [f"not used: {', '.join(names[:_LISTED_FOLDERS])}{more}"] if names else []


def folded(name: object) -> str:
    """Another system may have changed a name's case, or how its accents are stored."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, LARGEST_JSON, has_lines=False).content)
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise DataError(f"{place}: is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise DataError(f"{path}: is nested too deeply to be an annotation.") from None


def field(owner: Any, name: str, kinds: Any, place: str) -> Any:
    """A JSON object's member, which must have one of these types."""
    value = owner.get(name) if isinstance(owner, dict) else None
    if not isinstance(value, kinds):
        found = "is missing" if value is None else f"cannot be {value!r:.60}"
        raise DataError(f'{place}: "{name}" {found}.')
    return value


def _folded_parts(path: Path) -> _Parts:
    return tuple(folded(os.path.abspath(path)).split("/"))
