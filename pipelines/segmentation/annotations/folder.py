"""What the readers share: the folder's files, and finding the image that an annotation names."""

import collections
import json
import os
import unicodedata
from pathlib import Path, PureWindowsPath
from typing import Any, Dict, Iterable, List, Optional, Sequence, Tuple

from gradwire.errors import DataError
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.image_files import Listing
from gradwire.pipelines.segmentation.pairing import split_named
from gradwire.pipelines.segmentation.samples import Record
from gradwire.text import MIB, read_text

LARGEST_JSON = 512 * MIB
_LISTED_FOLDERS = 5


class Folder:
    """Only its own files are ever read, whatever paths an annotation holds."""

    def __init__(
        self,
        root: Path,
        listing: Listing,
        bad: BadRecords,
        missing_mask_is_clean: bool = False,
        fills_boxes: bool = False,
    ) -> None:
        self.root, self.images, self.others, self.bad = root, listing.images, listing.others, bad
        self.missing_mask_is_clean, self.fills_boxes = missing_mask_is_clean, fills_boxes
        self._by_name: Dict[str, List[Path]] = collections.defaultdict(list)
        self._homes = {folded(os.path.normpath(path.parent)) for path in self.images}
        for path in self.images:
            self._by_name[folded(path.name)].append(path)

    def with_suffix(self, *suffixes: str) -> List[Path]:
        return [path for path in self.others if path.suffix.casefold() in suffixes]

    def split_of(self, path: Path) -> Optional[str]:
        """By the innermost folder that is named as one."""
        folders = path.relative_to(self.root).parent.parts
        return next(filter(None, map(split_named, reversed(folders))), None)

    def find_image(self, name: str, near: Path, split: Optional[str] = None) -> Optional[Path]:
        """The image that the file `near` names. Its folders may be those of another machine."""
        parts = PureWindowsPath(name).parts  # Takes either kind of slash.
        candidates = self._by_name.get(folded(parts[-1]), []) if parts else []
        exact = os.path.normpath(near.parent.joinpath(*parts))
        # Where the named folder is here, a namesake elsewhere is another picture.
        bases = (
            (near.parent, self.root) if parts[1:] else (near.parent,) * bool(self.split_of(near))
        )
        homes = {
            folded(os.path.normpath(base.joinpath(*parts[:-1]))) for base in bases
        } & self._homes
        candidates = [
            one for one in candidates if not homes or folded(os.path.normpath(one.parent)) in homes
        ]
        backwards = [folded(part) for part in reversed(parts)]

        def fit(path: Path) -> Tuple[int, ...]:
            return (
                os.path.normpath(path) == exact,
                _shared([folded(part) for part in reversed(path.parts)], backwards),
                split is not None and self.split_of(path) == split,
                _shared(path.parts, near.parts),
                path.name == parts[-1],
            )

        best = sorted(candidates, key=fit, reverse=True)[:2]
        if len(best) == 2 and fit(best[0]) == fit(best[1]):
            raise DataError(f"{name} may be {best[0]} or {best[1]}.")
        return best[0] if best else None

    def without_annotation(self, images: Iterable[Path], lacking: str) -> List[Record]:
        """Clean images, if the user says that they are."""
        records = [Record(image, None, self.split_of(image)) for image in images]
        for record in [] if self.missing_mask_is_clean else records:
            self.bad.report(
                f"{record.image}: has no {lacking}. If every image without one was inspected and "
                "is free of defects, add --set missing_mask=clean."
            )
        return records if self.missing_mask_is_clean else []

    def unused(self, used: Iterable[Path]) -> List[str]:
        """A note on the other images: a whole folder by its name, and part of one by a count."""
        taken = set(used)
        homes = {path.parent for path in taken}
        left = collections.Counter(path.parent for path in self.images if path not in taken)
        names = sorted(
            f"{count} image(s) in " * (home in homes) + f"{home.relative_to(self.root)}/"
            for home, count in left.items()
        )
        more = f" and {len(names) - _LISTED_FOLDERS} more" * (len(names) > _LISTED_FOLDERS)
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


def _shared(one: Sequence[str], other: Sequence[str]) -> int:
    return len(os.path.commonprefix([list(one), list(other)]))
