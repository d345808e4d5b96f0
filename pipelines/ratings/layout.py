"""Works out from a table's first lines how it is separated and what its columns hold."""

import collections
import contextlib
import itertools
import re
from pathlib import Path
from typing import Dict, List, NamedTuple, Sequence

from gradwire.errors import DataError, UsageError
from gradwire.pipelines.ratings.times import are_values, number_in
from gradwire.text import Rows, split_rows

ROLES = ("user", "item", "rating", "time")
SEPARATORS = {"colons": "::", "tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " "}

_USER = "user|u|uid|customer|client|member|reviewer|visitor|account|person|buyer|reader"
_ITEM = "item|i|iid|movie|film|product|article|book|isbn|asin|sku|song|track|artist|game|business"
_ITEM += "|video|anime|recipe"
_TIME = "time|timestamp|ts|date|datetime|when|unixtime|epoch|rated(at|on)|created(at)?|eventtime"
_TIME += "|(rating|review)(date|time)|unixreviewtime|orderdate|purchasedate"
_ID = "(id|idx|no|number|code)"
_NAMES = {  # A later pattern counts only if no column fits an earlier one.
    "user": [f"({_USER}){_ID}", _USER, "username|name"],
    "item": [f"({_ITEM}){_ID}", _ITEM, "title|movietitle|itemname|productname"],
    "rating": ["ratings?|rate|score|stars?|overall|value|bookrating"],
    "time": [f"({_TIME})(ms|utc)?"],
}
_DATE_PARTS = ("year|yyyy|yy|yr|y", "month|mm|mon|m", "day|dayofmonth|dd|d|date")
_YEAR = re.compile(r"(19|20)\d\d")
_LARGEST_RATING, _MOST_WIDE_TITLES = 100, 5
_REMEDY = "Give each column's role in order: `--set columns=` and user, item, rating, time or -."
_JOINING = (
    "Join them into one, such as 2021-03-14 09:30, or do without times: `--set columns=` with "
    "user, item, rating or - for each column."
)


class TableFormat(NamedTuple):
    separator: str
    roles: List[str]
    lines_above: int
    header: List[str]
    columns: List[List[str]]  # The filled cells of the first lines.
    notes: List[str]


def find_layout(
    path: Path, lines: List[str], columns: str, separator: str, quoted: bool
) -> TableFormat:
    """`columns` is "auto", or the role of each column."""
    declared = re.fullmatch(r'"?sep=([\t -~])"?[,;\s]*', lines[0], re.IGNORECASE)
    marks = [declared[1]] if declared else list(SEPARATORS.values())
    marks = marks if separator == "auto" else [SEPARATORS[separator]]
    lines = ["", *lines[1:]] if declared else lines
    # NumPy's savetxt puts `# ` before a header.
    lines = [line[2:] if _is_commented_header(line) else line for line in lines]
    split = {mark: split_rows(path, lines, mark, quoted) for mark in marks}
    # A mark that a few ids or titles contain is no separator.
    tables = {m: t for m, t in split.items() if _mostly([1 < len(r) <= 1000 for r in t.values()])}
    # Below a header, most lines may be those of long quoted cells.
    headed = [mark for mark, rows in split.items() if any(map(_is_header, rows.values()))]
    if not tables and not headed:
        raise DataError(f"{path}: is no table of 2 to 1,000 columns, with a user and an item.")
    marks = headed[:1] or _possible_separators(path, tables, columns)
    if len(marks) > 1:
        names = (f"`--set separator={name}`" for name in SEPARATORS if SEPARATORS[name] in marks)
        raise DataError(f"{path}: can be split in several ways. Choose with {' or '.join(names)}.")
    return _layout(path, marks[0], split[marks[0]], columns)


def require_whole_dates(path: Path, header: List[str], roles: Sequence[str] = ()) -> None:
    """Refuses a year, a month and a day in columns of their own, unless another has the time."""
    parts = [
        [name for name in header if re.fullmatch(f"({_TIME}|rating|review)?({part})", _plain(name))]
        for part in _DATE_PARTS
    ]
    times = {name for name, role in zip(header, roles) if role == "time"}
    if all(parts) and times <= set(parts[2]) and len(parts[2]) == 1:
        listed = ", ".join(repr(names[0]) for names in parts)
        raise DataError(f"{path}: the date is spread over the columns {listed}. {_JOINING}")


def _possible_separators(path: Path, tables: Dict[str, Rows], columns: str) -> List[str]:
    """Those that set ratings or times apart; failing that, those that split the lines evenly."""
    telling, even = [], {}
    for mark, rows in tables.items():
        widths = collections.Counter(map(len, rows.values()))
        even[mark] = 0 if mark == " " else max(widths.values())
        with contextlib.suppress(DataError):
            layout = _layout(path, mark, rows, columns)
            values = [c for role, c in zip(layout.roles, layout.columns) if role in ROLES[2:]]
            if any(_mostly(are_values(cells)) for cells in values):
                telling.append(mark)
    # Names and dates are full of spaces, so a space never settles it against another mark.
    rivals = [mark for mark in tables if mark in telling or even[mark] >= 0.9 * max(even.values())]
    return [mark for mark in telling if mark != " "] or rivals


def _layout(path: Path, separator: str, rows: Rows, given: str) -> TableFormat:
    is_title = {n: len(row) == 1 and any(map(str.isalpha, row[0])) for n, row in rows.items()}
    headers = [line for line, row in rows.items() if _is_header(row)]
    first = headers[0] if headers else next(line for line in rows if not is_title[line])
    below = [row for line, row in rows.items() if line > first]
    # A header of unknown names has words alone, above numbers or times.
    has_header = bool(headers) or not any(are_values(rows[first])) and any(
        _plain(name) in ROLES or _mostly(are_values(cells))
        for name, cells in zip(rows[first], _columns([row[:1000] for row in below]))
    )  # fmt: skip
    header, body = (rows[first], below) if has_header else ([], [rows[first], *below])
    if not body:
        raise DataError(f"{path}: has a header but no ratings.")
    width = len(header) or collections.Counter(map(len, body)).most_common(1)[0][0]
    columns = _columns([row[:width] for row in body] + [[""] * width])
    if given != "auto":
        roles = _given_roles(given)
        if len(roles) < width or header and set(roles[width:]) - {"-"}:
            raise DataError(f"{path}: has {width} columns, but columns={given} names {len(roles)}.")
    elif header:
        roles = _named_roles(path, first, header, columns)
    else:
        roles = _guessed_roles(path, columns)
    above = [line for line, row in rows.items() if line < first and len(row) == width]
    if len(above) > _MOST_WIDE_TITLES:
        raise DataError(
            f"{path}, line {first}: is a header, but {len(above)} lines above it look like "
            "ratings. Move it above them, or remove them if they are none."
        )
    titles = sum(line < first for line in rows)
    notes = [f"{titles} title line(s) passed over"] if titles else []
    if not header:
        notes.append(f"no header, so read as {', '.join(roles)}")
    lines_above = first if header else first - 1
    return TableFormat(separator, roles, lines_above, header, columns, notes)


def _mostly(truths: Sequence) -> bool:
    return 2 * sum(map(bool, truths)) > len(truths)


def _columns(rows: List[List[str]]) -> List[List[str]]:
    return [list(filter(None, cells)) for cells in itertools.zip_longest(*rows)]


def _plain(name: str) -> str:
    """Without case, punctuation, or a remark such as the unit in brackets."""
    return re.sub(r"[\W_]", "", re.sub(r"\(.*\)|\[.*\]|:\w+$", "", name[:200]).casefold())


def _named(role: str, names: List[str]) -> List[int]:
    found = ([at for at, n in enumerate(names) if re.fullmatch(p, _plain(n))] for p in _NAMES[role])
    return next(filter(None, found), [])


def _is_header(row: List[str]) -> bool:
    has_ids = 1 < len(row) <= 1000 and all(_named(role, row) for role in ROLES[:2])
    return has_ids and set(map(number_in, row)) == {None}


def _is_commented_header(line: str) -> bool:
    return line.startswith("# ") and _is_header(line[2:].split(" "))


def _given_roles(columns: str) -> List[str]:
    roles = [name.strip().lower() for name in columns.split(",")]
    named = [role for role in roles if role != "-"]
    if len(set(named)) < len(named) or not {"user", "item"} <= set(named) <= set(ROLES):
        raise UsageError(f"columns must list user and item, each once; got {columns!r}. {_REMEDY}")
    return roles


def _named_roles(path: Path, line: int, names: List[str], columns: List[List[str]]) -> List[str]:
    place, roles = f"{path}, line {line}", {}
    for role in ROLES:
        found = _named(role, names)
        if len(found) > 1 or not found and role in ROLES[:2]:
            listed = ", ".join(repr(names[at]) for at in found or range(len(names)))
            raise DataError(f"{place}: it is unclear which of {listed} is the {role}. {_REMEDY}")
        roles.update(dict.fromkeys(found, role))
    for at, name in enumerate(names):
        is_named_so = re.search("time|date(?![a-z])|^date|^day$", name, re.IGNORECASE)
        is_open = at not in roles and "time" not in roles.values()
        if is_open and (is_named_so or _mostly(are_values(columns[at], only_times=True))):
            require_whole_dates(path, names)
            raise DataError(f"{place}: {name!r} may be the time of the rating. {_REMEDY}")
    return [roles.get(at, "-") for at in range(len(names))]


def _guessed_roles(path: Path, columns: List[List[str]]) -> List[str]:
    roles = ["user", "item"]
    for number, cells in enumerate(columns[2:], 3):
        are_small = [n is not None and abs(n) <= _LARGEST_RATING for n in map(number_in, cells)]
        # 0 and 5 may be the halves of ratings that were split at their decimal comma.
        follows_rating = roles[2:] == ["rating"] and not set(cells) <= {"0", "5"}
        if "rating" not in roles and (not cells or _mostly(are_small)):
            roles.append("rating")
        elif follows_rating or "time" not in roles and _mostly(are_values(cells, only_times=True)):
            roles.append("time")
        elif len(columns) > 4 and any(_mostly([*map(_YEAR.fullmatch, one)]) for one in columns[2:]):
            raise DataError(f"{path}: the date seems to be spread over several columns. {_JOINING}")
        else:
            raise DataError(f"{path}: has no header, and column {number} is unclear. {_REMEDY}")
    return roles
