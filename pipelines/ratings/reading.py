"""Reads a table of ratings: MovieLens in any layout, or a CSV or TSV of the user's own."""

import csv
import io
import itertools
import re
from pathlib import Path
from typing import Dict, List, Match, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.ratings.layout import ROLES, TableFormat, find_layout, require_whole_dates
from gradwire.pipelines.ratings.table import Ratings, import_pandas, one_spelling
from gradwire.pipelines.ratings.times import is_rounded, number_in, parse_times
from gradwire.text import MIB, ONE_CHARACTER, read_text

_MOST_BYTES, _HEAD_LINES = 4096 * MIB, 200
_MOVIELENS_NAMES = ("ratings.csv", "ratings.dat", "u.data")
_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".data", ".tab")
_NO_RATING = ("", "na", "n/a", "nan", "null")
_YES_OR_NO = re.compile(r"-?[01](\.0)?|true|false|yes|no", re.IGNORECASE)
_ANSWERS = re.compile(r"label|target|y|click(ed)?|liked?|bought|purchased?", re.IGNORECASE)
_ZERO_OR_LESS = re.compile(r"-.*|[0.,]+(e.*)?|false|no", re.IGNORECASE)
# While pandas reads, these stand for a separator or line end in quotes, and for a stray quote.
_HELD_MARK, _HELD_END, _STRAY = "\x10", "\x11", "\x12"
_UNBALANCED = "has unbalanced quotes. If no cell of the file is quoted, add `--set quotes=none`"


def read_ratings(
    path: Path, skip_bad: bool = False, columns: str = "auto", date_order: str = "auto",
    encoding: str = "auto", separator: str = "auto", quotes: str = "auto",
    is_version_1: bool = False,
) -> Ratings:  # fmt: skip
    """`path` is the table or its folder. docs/ncf.md describes what is accepted."""
    path = _find_table(path)
    text, encoding = read_text(path, _MOST_BYTES, encoding)
    text = one_spelling(text)
    head = text[: 4 * MIB].split("\n")[:_HEAD_LINES]
    layout = find_layout(path, head, columns, separator, quotes != "none")
    if columns == "auto" and not is_version_1:
        require_whole_dates(path, layout.header, layout.roles)
    how = f"read as {encoding}, separated by {layout.separator!r}"
    if '"' in text:
        how += ", quotes as text" if quotes == "none" else ", CSV quotes"
    content = _one_record_a_line(path, text, layout, quotes != "none" and '"' in text)
    del text
    content, lines, faults = _even_records(path, content, layout, quotes)
    if not content:
        raise _without_ratings(path, _messages(path, faults))
    cells = _parse(content, layout, quotes)
    del content
    used = {layout.roles[at]: column for at, column in cells.items()}
    # A spreadsheet saves an empty row as a line of separators.
    good = np.any([values.astype(bool)[codes] for values, codes in cells.values()], 0)
    if layout.header:  # Files that were joined repeat it.
        ids = ((layout.header[layout.roles.index(role)], *used[role]) for role in ROLES[:2])
        repeats = np.all([(values == name)[codes] for name, values, codes in ids], 0)
        faults.update(dict.fromkeys(lines[np.flatnonzero(repeats)], "repeats the header"))
        good &= ~repeats
    times = None
    for role in filter(used.get, ROLES):
        values, codes = used[role]
        is_bad = np.zeros(len(values), bool)
        if role != "time":
            is_bad[:] = [bool(_fault(role, text)) for text in values]
        elif values[codes[good]].astype(bool).any():
            times, kind = parse_times(values, codes[good], date_order, path, lines[good])
            is_bad, how = np.isnan(times), f"{how}, times as {kind}"
        if role in ROLES[2:] and good.any() and is_bad[codes[good]].all():
            row, at = np.argmax(good), layout.roles.index(role)
            others = ",".join("-" if one == role else one for one in layout.roles)
            raise DataError(
                f"{path}, line {lines[row]}: {_fault(role, str(values[codes[row]]))}, and column "
                f"{at + 1} has no good {role}. To ignore it, add `--set columns={others}`."
            )
        for row in np.flatnonzero(is_bad[codes] & good):
            faults[lines[row]], good[row] = _fault(role, str(values[codes[row]])), False
    skipped = _messages(path, faults)
    if not good.any():
        raise _without_ratings(path, skipped)
    if skipped and not skip_bad:
        # Where many lines are bad, the reading may be at fault, and skipping would hide that.
        is_rare = len(skipped) <= 1 + len(good) // 100 and "--set" not in skipped[0]
        advice = "`--on-bad-record skip` passes over it."
        raise DataError(f"{skipped[0]} {advice if is_rare else f'Bad lines: {len(skipped):,}.'}")
    notes = [how, *layout.notes]
    ignored = {at: name for at, name in enumerate(layout.header) if layout.roles[at] == "-"}
    for at, (values, codes) in cells.items():
        if layout.roles[at] in ("rating", "-"):
            is_zero = np.array([bool(_ZERO_OR_LESS.fullmatch(v)) for v in values])[codes] & good
            name = layout.header[at] if layout.header else f"column {at + 1}"
            count, fate = is_zero.sum(), "positives"
            answers = layout.roles[at] == "rating" or columns == "auto" and _ANSWERS.fullmatch(name)
            if answers and not is_version_1 and 0 < count < good.sum():
                present = values[np.flatnonzero(np.bincount(codes[good]))]
                if all(map(_YES_OR_NO.fullmatch, filter(None, present))):
                    good, fate = good & ~is_zero, "left out"
                    ignored.pop(at, None)
            if count:
                notes.append(f"{count:,} line(s) with 0 or less in {name} are {fate}")
    if any(ignored.values()):
        notes.append(f"column(s) {', '.join(filter(None, ignored.values()))} ignored")
    (user_ids, users), (item_ids, items) = used["user"], used["item"]
    kept = users[good], items[good], None if times is None else times[used["time"][1][good]]
    return Ratings(str(path), list(user_ids), list(item_ids), *kept, notes, skipped)


def _messages(path: Path, faults: Dict[int, str]) -> List[str]:
    return [f"{path}, line {line}: {cause}." for line, cause in sorted(faults.items())]


def _without_ratings(path: Path, skipped: List[str]) -> DataError:
    return DataError(" ".join([f"{path}: has no good rating.", *skipped[:1]]))


def _find_table(path: Path) -> Path:
    """MovieLens's file, in the folder or one below it; failing that, the only table there."""
    if not path.is_dir():
        return path
    tables = [
        file
        for file in sorted([*path.glob("*"), *path.glob("*/*")])
        if file.suffix.lower() in _SUFFIXES and file.is_file()
        if not file.name.lower().startswith(("readme", "license", "~$"))
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    levels = [[file for file in tables if (file.parent == path) == top] for top in (True, False)]
    named = [[file for file in files if file.name.lower() in _MOVIELENS_NAMES] for files in levels]
    found = next(filter(None, [*named, *levels]), None)
    if found is None:
        raise DataError(f"{path}: has no {', '.join(_MOVIELENS_NAMES)} or other table of ratings.")
    if len(found) > 1:
        names = ", ".join(str(file.relative_to(path)) for file in found[:5])
        raise DataError(f"{path}: has {len(found)} tables ({names}). Name one with --data.")
    return found[0]


def _one_record_a_line(path: Path, text: str, layout: TableFormat, has_quotes: bool) -> bytes:
    def hold(cell: Match[str]) -> str:
        if cell["end"] is not None:
            return cell[0].replace(mark, _HELD_MARK).replace("\n", _HELD_END)
        if "\n" in cell[0].rstrip("\n"):
            line = layout.lines_above + text.count("\n", 0, cell.start()) + 1
            raise DataError(f"{path}, line {line}: {_UNBALANCED}.")
        return cell[0].replace('"', _STRAY)

    mark = layout.separator.replace("::", ONE_CHARACTER)
    text = text.split("\n", layout.lines_above)[-1].replace(layout.separator, mark)
    if not text.endswith("\n"):
        text += "\n"
    if has_quotes:  # A quoted cell that holds no separator, quote or line end needs no visit.
        ends, pad = re.escape(mark) + "\n", "" if mark == " " else " *"
        opening = f'(?<![^{ends}]){pad}"(?![^"{ends}]*"[{ends}])'
        text = re.sub(f'{opening}[^"]*(?:""[^"]*)*(?:"(?P<end>{pad}(?=[{ends}]))?)?', hold, text)
    return (re.sub("(?<![^ \n]) +", "", text) if mark == " " else text).encode()


def _even_records(
    path: Path, content: bytes, layout: TableFormat, quotes: str
) -> Tuple[bytes, np.ndarray, Dict[int, str]]:
    """Those of the table's width, their lines, and the others' faults, which pandas would hide."""
    width, mark = len(layout.roles), layout.separator.replace("::", ONE_CHARACTER).encode()
    kept = b"\n" + mark + (_HELD_MARK + _HELD_END + _STRAY).encode()
    marks = np.frombuffer(content.translate(None, bytes(set(range(256)) - set(kept))), "u1")
    ends = np.flatnonzero(marks == kept[0])
    rows = (ends.searchsorted(np.flatnonzero(marks == one)) for one in kept[2:])
    held, breaks, strays = (np.bincount(one, None, len(ends)).astype("i4") for one in rows)
    is_even = (np.diff(ends, prepend=-1) - held - breaks == width) & (strays == 0)
    lines = layout.lines_above + np.cumsum(1 + breaks, dtype="i4") - breaks
    if quotes == "auto" and breaks.any() and all((held == breaks * (width - 1))[breaks > 0]):
        raise DataError(
            f"{path}, line {lines[breaks > 0][0]}: a quote runs over lines that may be ratings. If "
            "they are, add `--set quotes=none`; if they are one cell, `--set quotes=csv`."
        )
    if is_even.all():
        return content, lines, {}
    bounds = np.append(0, np.flatnonzero(np.frombuffer(content, "u1") == kept[0]) + 1)
    even, faults, done = io.BytesIO(), {}, 0
    for row in np.flatnonzero(~is_even).tolist():
        even.write(memoryview(content)[bounds[done] : bounds[row]])
        cells, done = content[bounds[row] : bounds[row + 1] - 1].split(mark), row + 1
        filled = [at for at, cell in enumerate(cells) if cell.strip() not in (b"", b'""')]
        if filled and filled[-1] < width <= len(cells) and not strays[row]:
            is_even[row] = even.write(mark.join(cells[:width]) + b"\n")
        elif filled:
            uneven = f"has {len(cells)} field(s), not {width}"
            faults[lines[row]] = _UNBALANCED if strays[row] else uneven
    even.write(memoryview(content)[bounds[done] :])
    return even.getvalue(), lines[is_even], faults


def _parse(
    content: bytes, layout: TableFormat, quotes: str
) -> Dict[int, Tuple[np.ndarray, np.ndarray]]:
    """The values, and each row's position among them, of the columns with a role or with flags."""
    pandas, kinds, cells = import_pandas(), {}, {}
    for at, (role, head) in enumerate(itertools.zip_longest(layout.roles, layout.columns)):
        if role != "-" or head and all(map(_YES_OR_NO.fullmatch, head)):
            # Millions of distinct times fit in memory only as numbers, which must lose nothing.
            is_plain = role == "time" and all(re.fullmatch(r"[1-9][\d.]*", c) for c in head or "-")
            is_plain = is_plain and b"E+" not in content and b"e+" not in content
            kinds[at] = "float64" if is_plain else "object" if role == "time" else "category"
    options = {
        "sep": layout.separator.replace("::", ONE_CHARACTER), "names": range(len(layout.roles)),
        "quoting": csv.QUOTE_NONE if quotes == "none" else csv.QUOTE_MINIMAL, "na_filter": False,
        "skipinitialspace": True, "skip_blank_lines": False, "usecols": list(kinds),
    }  # fmt: skip
    try:
        frame = pandas.read_csv(io.BytesIO(content), dtype=kinds, **options)
    except ValueError:  # A time further down is no plain number.
        frame = pandas.read_csv(io.BytesIO(content), dtype=object, **options)
    for at, column in frame.items():
        if column.dtype.kind == "f":
            cells[at] = column.to_numpy(), np.arange(len(column), dtype=np.int32)
        else:
            rows, raw = pandas.factorize(column)
            joined = "\0".join(raw.tolist()).replace(_HELD_MARK, layout.separator)
            texts = map(str.strip, joined.replace(_HELD_END, "\n").split("\0"))
            codes, distinct = pandas.factorize(np.array(list(texts), object))
            cells[at] = distinct, codes.astype(np.int32)[rows]
    return cells


def _fault(role: str, text: str) -> str:
    if role == "rating":
        is_number = text.lower() in _NO_RATING or number_in(text) is not None
        return "" if is_number else f"the rating {text[:80]!r} is not a number"
    if role == "time" and text:
        return f"the time {text[:80]!r} is neither a full date nor a number with all its digits"
    if "E+" in text and is_rounded(text):
        return f"the {role} {text!r} is a long id that a spreadsheet has rounded"
    if "\n" in text:
        return f"the {role}'s quotes run over several lines"
    return "" if text else f"has no {role}"
