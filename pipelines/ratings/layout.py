"""Works out from a table's first lines how it is delimited and what its columns hold."""

import collections
import csv
import re
from pathlib import Path
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence

from gradwire.errors import DataError, UsageError
from gradwire.pipelines.ratings.times import looks_like_time, number_in
from gradwire.pipelines.text_tables import Row

ROLES = ("user", "item", "rating", "time")
UNIT_SEPARATOR = "\x1f"
"""Stands in for `::`, since the parsers take one character."""

_NAMES = {
    "user": "user u uid customer client member reviewer visitor account person buyer reader",
    "item": "item i iid movie film product article book isbn asin sku song track artist game "
    "business video anime recipe",
    "rating": "rating ratings rate score stars star overall value bookrating",
    "time": "time timestamp ts date datetime when unixtime epoch ratedat ratedon createdat created "
    "eventtime ratingdate ratingtime reviewdate reviewtime unixreviewtime orderdate purchasedate",
}
# For a role that no column has one of the names above for.
_WEAKER_NAMES = {"user": "username name", "item": "title movietitle itemname productname"}
_DELIMITERS = ("::", "\t", ";", "|", ",", " ")
_LARGEST_RATING = 100
_REMEDY = (
    "Name the columns in their order, with - for one to ignore: `--set columns=user,item,-,time`."
)


class Layout(NamedTuple):
    delimiter: str
    columns: Dict[str, int]
    """The position of each role that the table has."""

    width: int
    lines_above: int
    """Those that come before the first rating."""

    header: Optional[List[str]]
    notes: List[str]


def find_layout(path: Path, lines: Sequence[str], columns: str) -> Layout:
    """`columns` is "auto", or the role of each column."""
    declared = re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0], re.IGNORECASE)
    delimiters = [declared[1]] if declared else _DELIMITERS
    tables = {mark: _rows(lines, mark)[bool(declared) :] for mark in delimiters}
    # A mark that a few ids or titles contain is no delimiter.
    splits = [mark for mark, rows in tables.items() if _mostly(rows, lambda row: row.cells[1:])]
    if not splits:
        raise DataError(
            f"{path}: has no table of ratings. That takes a user and an item on each line, "
            "separated by commas, semicolons, tabs or `::`."
        )
    headed = [(mark, row) for mark in splits for row in tables[mark] if _is_header(row.cells)]
    delimiter, header = headed[0] if headed else (splits[0], None)
    rows = tables[delimiter]
    if header is None:
        first = next(at for at, row in enumerate(rows) if not _is_title(row.cells))
        if _stands_out(rows[first], rows[first + 1 :]):
            header = rows[first]
        above = header.line if header else rows[first].line - 1
    else:
        above = header.line
    body = [row.cells for row in rows if row.line > above]
    if not body:
        raise DataError(f"{path}: has a header but no ratings.")
    usual_width = collections.Counter(map(len, body)).most_common(1)[0][0]
    width = len(header.cells) if header else usual_width

    if columns != "auto":
        roles = _given_roles(columns)
        if len(roles) < width or roles[width:].count("-") < len(roles[width:]) and header:
            raise DataError(
                f"{path}: has {width} columns, but columns={columns} names {len(roles)}."
            )
        width = len(roles)
    elif header:
        roles = _named_roles(f"{path}, line {header.line}", header.cells, body)
    else:
        roles = _guessed_roles(path, body, width)
    titles = sum(row.line <= above for row in rows) - bool(header)
    names = header.cells if header else []
    ignored = [name for name, role in zip(names, roles) if name and role == "-"]
    notes = [
        *[f"{titles} title line(s) passed over"] * bool(titles),
        *[f"no header, so read as {', '.join(roles)}"] * (header is None),
        *[f"column(s) {', '.join(ignored)} ignored"] * bool(ignored),
    ]
    positions = {role: at for at, role in enumerate(roles) if role != "-"}
    return Layout(delimiter, positions, width, above, names or None, notes)


def tidy(cells: Sequence[str]) -> List[str]:
    """Without spaces around the cells, and without the empty ones that trailing separators make."""
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


def _rows(lines: Sequence[str], delimiter: str) -> List[Row]:
    if delimiter == "::":
        lines, delimiter = [line.replace("::", UNIT_SEPARATOR) for line in lines], UNIT_SEPARATOR
    rows = (
        Row(number, tidy(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
        for number, line in enumerate(lines, 1)
    )
    return [row for row in rows if row.cells]


def _mostly(values: Sequence, test: Callable) -> bool:
    return 2 * sum(bool(test(value)) for value in values) > len(values)


def _column(body: Sequence[List[str]], at: int) -> List[str]:
    return [cells[at] for cells in body if at < len(cells) and cells[at]]


def _plain(name: str) -> str:
    """Without case, punctuation, or a remark such as the unit in brackets."""
    return re.sub(r"[\W_]", "", re.sub(r"\(.*\)|\[.*\]|:\w+$", "", name).casefold())


def _columns_named(role: str, names: Sequence[str]) -> List[int]:
    known = _NAMES[role].split()
    suffixes = ["id", "idx", "no", "number", "code"] if role in ROLES[:2] else []
    choices = (
        [name + suffix for name in known for suffix in suffixes],
        [name + suffix for name in known for suffix in ("", "ms", "utc")]
        if role == "time"
        else known,
        _WEAKER_NAMES.get(role, "").split(),
    )
    found = ([at for at, name in enumerate(names) if _plain(name) in one] for one in choices)
    return next(filter(None, found), [])


def _is_header(cells: Sequence[str]) -> bool:
    has_names = _columns_named("user", cells) and _columns_named("item", cells)
    return bool(has_names) and all(number_in(cell) is None for cell in cells)


def _is_title(cells: Sequence[str]) -> bool:
    return len(cells) == 1 and any(character.isalpha() for character in cells[0])


def _stands_out(first: Row, others: Sequence[Row]) -> bool:
    """Whether it is a header of unknown names: words alone, above numbers or times."""

    def is_value(cell: str) -> bool:
        return number_in(cell) is not None or looks_like_time(cell)

    body = [row.cells for row in others]
    has_values = any(_mostly(_column(body, at), is_value) for at in range(len(first.cells)))
    has_name = any(len(cell) > 1 and _plain(cell) in ROLES for cell in first.cells)
    return (has_values or has_name) and not any(map(is_value, first.cells))


def _given_roles(columns: str) -> List[str]:
    roles = [name.strip().lower() for name in columns.split(",")]
    named = [role for role in roles if role != "-"]
    if len(set(named)) < len(named) or not {"user", "item"} <= set(named) <= set(ROLES):
        raise UsageError(
            "columns must list user and item, and may list rating and time, each once, with - "
            f"for a column to ignore; got {columns!r}."
        )
    return roles


def _named_roles(place: str, names: Sequence[str], body: Sequence[List[str]]) -> List[str]:
    roles = ["-"] * len(names)
    for role in ROLES:
        found = _columns_named(role, names)
        if len(found) > 1:
            rivals = " and ".join(repr(names[at]) for at in found)
            raise DataError(f"{place}: {rivals} could each be the {role}. {_REMEDY}")
        if found:
            roles[found[0]] = role
        elif role in ROLES[:2]:
            raise DataError(f"{place}: none of {', '.join(names)} names the {role}. {_REMEDY}")
    for at, name in enumerate(names):
        if roles[at] == "-" and "time" not in roles:
            is_named_so = re.search("time|date(?![a-z])|^date", name, re.IGNORECASE)
            if is_named_so or _mostly(_column(body, at), looks_like_time):
                raise DataError(f"{place}: {name!r} may be the time of the rating. {_REMEDY}")
    return roles


def _guessed_roles(path: Path, body: Sequence[List[str]], width: int) -> List[str]:
    def is_rating(cell: str) -> bool:
        number = number_in(cell)
        return number is not None and abs(number) <= _LARGEST_RATING

    roles = ["user", "item"]
    for at in range(2, width):
        cells = _column(body, at)
        if "rating" not in roles and (not cells or _mostly(cells, is_rating)):
            roles.append("rating")
        elif (
            "time" not in roles
            and _mostly(cells, looks_like_time)
            or roles[2:] == ["rating"]
            and not set(cells) <= {"0", "5"}
        ):
            roles.append("time")
        else:
            raise DataError(f"{path}: has no header, and column {at + 1} is unclear. {_REMEDY}")
    return roles
