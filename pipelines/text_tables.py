"""Small delimited text files, as scripts, editors and spreadsheets save them."""

import codecs
import csv
import re
from pathlib import Path
from typing import List, NamedTuple

from gradwire.errors import DataError

_DELIMITERS = "\t,;|"


class Row(NamedTuple):
    line: int
    """Counted from 1."""

    cells: List[str]


def read_rows(path: Path) -> List[Row]:
    """The rows that hold anything, without `#` comments, with their cells stripped.

    The delimiter is the one of tab, comma, semicolon and bar that most lines have; failing that,
    spaces. A row is one line.
    """
    lines = [line.lstrip("\ufeff") for line in re.split(r"\r\n|\r|\n", read_text(path))]
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    votes = {mark: sum(mark in line for _, line in filled) for mark in _DELIMITERS}
    delimiter = max(votes, key=votes.__getitem__)
    rows = []
    for number, line in filled:
        try:
            if delimiter in line:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            else:
                cells = line.split()
        except csv.Error as error:
            raise DataError(f"{path}, line {number}: {error}.") from None
        cells = [cell.strip() for cell in cells]
        if any(cells) and not re.match(r"#(\s|$)", line):
            rows.append(Row(number, cells))
    return rows


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: cannot be read: {error.strerror}.") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in content[:2]:
        encodings = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8", "cp1252"]
    for encoding in encodings:
        try:
            return content.decode(encoding).rstrip("\x1a")
        except UnicodeDecodeError:
            continue
    raise DataError(f"{path}: is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
