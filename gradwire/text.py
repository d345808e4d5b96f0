"""Turns a user's file into text and cells, for every reader."""

import codecs
import csv
import re
from pathlib import Path
from typing import Dict, List, NamedTuple, Sequence

from gradwire.errors import DataError
from gradwire.lazy import import_needed

MIB = 1 << 20
ONE_CHARACTER = "\x1f"  # Stands in for `::`, since parsers take no longer separator.
Rows = Dict[int, List[str]]  # By line, counted from 1.
_BYTE_ORDER_MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "UTF-8": (codecs.BOM_UTF8,),
}
# A word in another alphabet. The detector overlooks a few of them in a large file.
_OTHER_ALPHABET = re.compile(rb"[\xc0-\xff]{4}")


class Text(NamedTuple):
    content: str
    """Its lines end in LF."""

    encoding: str

    def notes(self, path: Path) -> List[str]:
        return [] if self.encoding == "UTF-8" else [f"{path.name} is read as {self.encoding}"]


def read_text(
    path: Path,
    most_bytes: int = 16 * MIB,
    encoding: str = "",
    errors: str = "strict",
    has_lines: bool = True,
) -> Text:
    """Decodes a file by its byte-order mark, else as `encoding`, else as UTF-8 or Windows-1252.

    Args:
        encoding: "auto" names none, but has a refusal mention the setting `encoding`.
        errors: as for `bytes.decode`. Only "strict" may need a package, so the launcher avoids it.
        has_lines: whether to limit the length of a line. A JSON file may be a single one.
    """
    data = _read_bytes(path, most_bytes, has_lines)
    marked = [name for name, marks in _BYTE_ORDER_MARKS.items() if data.startswith(marks)]
    if marked:
        name = marked[0]
    elif encoding not in ("", "auto"):
        name = encoding
    else:
        name = "Windows-1252" if errors == "strict" and _is_windows_1252(data) else "UTF-8"
    remedy = "name that with `--set encoding=NAME`" if encoding else "save it as UTF-8"
    remedy = f"If the whole file is text in another encoding, {remedy}."
    try:
        content = data.decode(name, errors)
    except LookupError:
        raise DataError(f"encoding={name} is unknown. Name one such as cp1251.") from None
    except UnicodeDecodeError as error:
        line = len(re.findall("\r\n?|\n", data[: error.start].decode(name, "replace"))) + 1
        cause = f"byte {error.object[error.start]:#04x} is not {name}"
        raise DataError(f"{path}, line {line}: {cause}. Correct the line. {remedy}") from None
    del data
    if "\0" in content:
        line = content.count("\n", 0, content.index("\0")) + 1
        cause = "has a zero byte, as an archive, a workbook or a damaged file does"
        raise DataError(f"{path}, line {line}: {cause}. {remedy}")
    # Files that were joined keep their marks, and DOS ends a file with Ctrl-Z.
    content = content.replace("\ufeff", "").rstrip("\x1a")
    return Text(content.replace("\r\n", "\n").replace("\r", "\n"), name)


def read_lines(path: Path) -> Dict[str, str]:
    """Those that hold anything, by their place for messages."""
    lines = enumerate(read_text(path).content.split("\n"), 1)
    return {f"{path}, line {number}": line for number, line in lines if line.strip()}


def text_if_any(path: Path) -> str:
    """Empty if the file cannot be read. For the system's files and other programs'."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def split_rows(path: Path, lines: Sequence[str], separator: str, quoted: bool = True) -> Rows:
    """The lines that hold anything, as stripped cells without the empty ones at their end."""
    mark, rows = separator.replace("::", ONE_CHARACTER), {}
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    for number, line in enumerate((line.replace(separator, mark) for line in lines), 1):
        try:
            (cells,) = csv.reader([line], delimiter=mark, quoting=quoting, skipinitialspace=True)
        except csv.Error as error:
            raise DataError(f"{path}, line {number}: {error}.") from None
        while cells and not cells[-1].strip():
            cells.pop()
        rows[number] = [cell.strip() for cell in cells]
    return {number: cells for number, cells in rows.items() if cells}


def _is_windows_1252(data: bytearray) -> bool:
    # With even one character of UTF-8, any other byte is damage, and is refused.
    if data.isascii() or not data.decode("UTF-8", "ignore").isascii():
        return False
    if _OTHER_ALPHABET.search(data):
        return False
    detector = import_needed("charset_normalizer", "Reading text that is not UTF-8")
    return bool(detector.from_bytes(data, cp_isolation=["cp1252"], preemptive_behaviour=False))


def _read_bytes(path: Path, most_bytes: int, has_lines: bool) -> bytearray:
    data, start = bytearray(), 0
    try:
        size = path.stat().st_size  # 0 for a pipe.
        with path.open("rb") as file:
            for block in iter(lambda: file.read(MIB), b""):
                data += block
                if max(size, len(data)) > most_bytes:
                    raise DataError(f"{path}: is over the limit of {most_bytes // MIB:,} MiB.")
                is_long = has_lines and len(data) - start > MIB
                if is_long and not re.search(b"[\r\n]", data[start:][: MIB + 1]):
                    line = len(data[: start + 1].splitlines())
                    raise DataError(f"{path}, line {line}: is over the limit of 1 MiB a line.")
                start = max(start, data.rfind(b"\n", start) + 1, data.rfind(b"\r", start) + 1)
    except OSError as error:
        raise DataError(f"{path}: cannot be read: {error.strerror}.") from None
    return data
