"""DAGM 2007 in its raw layout (Labels.txt) and in NVIDIA's preprocessed one (list CSVs)."""

import re
from pathlib import Path, PureWindowsPath
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Set

from gradwire.errors import DataError
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.image_files import IMAGE_SUFFIXES, Listing
from gradwire.pipelines.segmentation.annotations.folder import folded
from gradwire.pipelines.segmentation.pairing import split_named
from gradwire.pipelines.segmentation.samples import FolderLayout, ImageFiles
from gradwire.text import Rows, read_text, split_rows

_CSV_SPLITS = {"train_list.csv": "train", "test_list.csv": "test"}
_CSV_HEADER = ("image_filepath", "lbl_image_filepath", "is_defective")
_FLAG_WORDS = {"false": False, "no": False, "true": True, "yes": True}
_NO_MASK = frozenset({"", "0", "0.0", "-", "na", "n/a", "#n/a", "nan", "none", "null"})


class _Columns(NamedTuple):
    image: int
    mask: int
    flag: int


_RAW_COLUMNS = _Columns(image=2, mask=4, flag=1)
_CSV_COLUMNS = _Columns(image=0, mask=1, flag=2)


class _List(NamedTuple):
    """A file that lists the images in `folder`, whose masks are in `folder`/Label."""

    path: Path
    folder: Path
    split: Optional[str]
    columns: _Columns


def dagm_layout(listing: Listing, bad: BadRecords) -> Optional[FolderLayout]:
    """Reads every class that has lists among these files. None means that this is not DAGM."""
    lists = list(_find_lists(listing))
    if not lists:
        return None
    # Lists written on Windows need not match the letter case of the files.
    files = {folded(path): path for path in listing.images}
    records: List[ImageFiles] = []
    named: Set[Path] = set()
    notes: List[str] = []
    for one in lists:
        text = read_text(one.path)
        records += _read_list(one, _rows(one.path, text.content), files, named, bad)
        notes += [note for note in text.notes(one.path) if note not in notes]
    classes = dict.fromkeys(one.folder.absolute().parent.name for one in lists)
    kinds = {"raw" if one.columns is _RAW_COLUMNS else "preprocessed" for one in lists}
    name = f"DAGM {', '.join(classes)} ({' and '.join(sorted(kinds))} layout)"
    unlisted = [path for path in listing.images if path not in named]
    if unlisted:
        notes.append(f"{len(unlisted)} image file(s) in no list are not used, as {unlisted[0]}")
    return FolderLayout(name, records, notes)


def _find_lists(listing: Listing) -> Iterator[_List]:
    folders = list(dict.fromkeys(path.parent for path in listing.images))
    covered = set()
    for path in listing.others:
        split = _CSV_SPLITS.get(path.name.lower())
        folder = _folder_of_csv(path, split, folders) if split else None
        if folder:
            covered.add(folder)
            yield _List(path, folder, split, _CSV_COLUMNS)
    for path in listing.others:
        folder = path.parent.parent
        is_list = (path.parent.name.lower(), path.name.lower()) == ("label", "labels.txt")
        if is_list and folder in folders and folder not in covered:
            yield _List(path, folder, split_named(folder.absolute().name), _RAW_COLUMNS)


def _folder_of_csv(path: Path, split: str, folders: Sequence[Path]) -> Optional[Path]:
    """The split's folder beside the list, else in another folder of the same class."""
    candidates = [folder for folder in folders if folder.name.lower() == split]
    beside = [folder for folder in candidates if folder.parent == path.parent]
    same_class = [one for one in candidates if one.parent.name == path.absolute().parent.name]
    return next(iter(beside + same_class), None)


def _rows(path: Path, text: str) -> Rows:
    """By the separator that most lines have, and without `#` comments."""
    lines = ["" if re.match(r"#(\s|$)", line) else line for line in text.split("\n")]
    separator = max("\t,;|", key=lambda mark: sum(mark in line for line in lines))
    # Editors turn the tabs of a line into spaces. Each field is checked against the files.
    lines = [line if separator in line else separator.join(line.split()) for line in lines]
    return split_rows(path, lines, separator)


def _read_list(
    source: _List, by_line: Rows, files: Dict[str, Path], named: Set[Path], bad: BadRecords
) -> Iterator[ImageFiles]:
    rows = list(by_line.values())
    start = next((place for place, row in enumerate(rows) if _names_an_image(row)), None)
    if start is None:
        raise DataError(f"{source.path}: lists no image file.")
    header = next((row for row in rows[:start] if _header_columns(row)), None)
    columns = (header and _header_columns(header)) or source.columns
    # Above the first image there may be a title, but a damaged first record must not pass for one.
    while start and _has_record_shape(rows[start - 1], columns):
        start -= 1
    lines: Dict[Path, int] = {}
    for line, row in list(by_line.items())[start:]:
        if row == header:
            continue
        place = f"{source.path}, line {line}"
        with bad.reporting(place):
            record = _read_row(row, columns, source, files, named)
            if lines.setdefault(record.image, line) != line:
                raise DataError(f"{record.image.name} is already on line {lines[record.image]}.")
            yield record._replace(listed_at=place)


def _read_row(
    row: List[str], columns: _Columns, source: _List, files: Dict[str, Path], named: Set[Path]
) -> ImageFiles:
    def find(folder: Path, cell: str) -> Path:
        path = folder / PureWindowsPath(cell).name  # Takes either kind of slash.
        found = path if path.is_file() else files.get(folded(path))
        if found is None:
            raise DataError(f"{path} does not exist.")
        named.add(found)
        return found

    if len(row) <= max(columns.image, columns.flag) or not row[columns.image]:
        fields = "id, defect flag, image, 0, mask"
        if source.columns is _CSV_COLUMNS:
            fields = ", ".join(_CSV_HEADER)
        raise DataError(f"expected the fields {fields}; got {row}.")
    image = find(source.folder, row[columns.image])
    defective = _flag(row[columns.flag])
    if defective is None:
        raise DataError(f"the defect flag must be 0 or 1, got {row[columns.flag]!r}.")
    mask_name = row[columns.mask] if columns.mask < len(row) else ""
    has_mask = mask_name.lower() not in _NO_MASK
    if defective and not has_mask:
        raise DataError(f"{image.name} is flagged as defective, but no mask is named.")
    if defective:
        return ImageFiles(image, find(source.folder / "Label", mask_name), source.split)
    on_disk = files.get(folded(source.folder / "Label" / f"{image.stem}_label{image.suffix}"))
    if has_mask or on_disk:
        raise DataError(
            f"{image.name} is flagged as clean, but has the mask {on_disk or mask_name}."
        )
    return ImageFiles(image, None, source.split)


def _flag(cell: str) -> Optional[bool]:
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return _FLAG_WORDS.get(cell.lower())


def _header_columns(row: List[str]) -> Optional[_Columns]:
    names = [re.sub(r"[^a-z]", "", cell.lower()) for cell in row]
    wanted = [name.replace("_", "") for name in _CSV_HEADER]
    return _Columns(*map(names.index, wanted)) if set(wanted) <= set(names) else None


def _has_record_shape(row: List[str], columns: _Columns) -> bool:
    return len(row) > columns.flag and _flag(row[columns.flag]) is not None


def _names_an_image(row: List[str]) -> bool:
    return any(PureWindowsPath(cell).suffix.lower() in IMAGE_SUFFIXES for cell in row)
