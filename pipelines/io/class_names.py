"""Text files that name the classes."""

import re
from pathlib import Path
from typing import Dict, List, Optional, Sequence, Tuple

from gradwire.errors import DataError
from gradwire.text import MIB, read_text, split_rows

MAX_CLASSES = 1_000_000

_MOST_BYTES = 64 * MIB
_WHOLE = re.compile(r"[0-9]+(\.0+)?|[0-9](\.[0-9]+)?E\+[0-9]+")
_NUMBERED = re.compile(r'"?([0-9]+)"?\s*[:\t,;|]\s*(.*)')


def read_class_names(
    path: Path, notes: Optional[List[str]] = None, needs_numbers: bool = False
) -> Dict[int, str]:
    """From lines such as `0:cat`, or from one name a line. Empty if there is no such file.

    An encoding other than UTF-8 is added to `notes`.
    """
    if not path.is_file():
        return {}
    text = read_text(path, _MOST_BYTES)
    if notes is not None:
        notes += text.notes(path)
    lines = enumerate(map(str.strip, text.content.split("\n")), 1)
    filled = [(number, line) for number, line in lines if not re.match(r"#(\s|$)|[,;]*$", line)]
    filled = _from_table(path, filled) or filled
    if not _are_numbered(path, [line for _, line in filled]):
        if needs_numbers:
            raise DataError(f"{path}: needs a number and a name on each line, such as 1, rust.")
        return {label: _unquoted(line) for label, (_, line) in enumerate(filled)}
    names: Dict[int, str] = {}
    for number, line in filled:
        match = _NUMBERED.fullmatch(line)
        if not match and not names:
            continue  # A title or a header.
        if not match or int(match[1]) >= MAX_CLASSES:
            raise DataError(
                f"{path}, line {number}: {line[:60]!r} is not NUMBER:NAME with a number below "
                f"{MAX_CLASSES:,}."
            )
        label, name = int(match[1]), _unquoted(match[2])
        if names.setdefault(label, name) != name:
            raise DataError(f"{path}, line {number}: class {label} is already {names[label]!r}.")
    return names


def _from_table(path: Path, lines: List[Tuple[int, str]]) -> List[Tuple[int, str]]:
    """As NUMBER:NAME lines, if they are a spreadsheet's table with a column that counts up."""
    texts = [line for _, line in lines]
    separator = next((mark for mark in "\t;," if all(mark in line for line in texts)), None)
    if len(lines) < 2 or not separator or re.match("[0-9]+:", texts[0]):
        return []
    rows = list(split_rows(path, texts, separator).values())
    has_header = not any(map(_WHOLE.fullmatch, rows[0] if rows else []))
    if len(rows) < len(lines) or len(set(map(len, rows))) > 1:
        return []
    columns = list(zip(*rows[has_header:]))
    counters = [at for at, cells in enumerate(columns) if _counts_up(cells)]
    others = [at for at in range(len(columns)) if at not in counters[:1]]
    if len(others) > 1 and has_header:
        others = [at for at in others if re.search("name|label|class", rows[0][at], re.IGNORECASE)]
    if len(counters) != 1 or len(others) != 1:
        return []
    named = zip(lines[has_header:], columns[counters[0]], columns[others[0]])
    return [(number, f"{float(label):.0f}:{name}") for (number, _), label, name in named]


def _counts_up(cells: Sequence[str]) -> bool:
    numbers = sorted(float(cell) if _WHOLE.fullmatch(cell) else -1 for cell in cells)
    return numbers in (list(range(len(cells))), list(range(1, len(cells) + 1)))


def _are_numbered(path: Path, lines: List[str]) -> bool:
    """Decided for the whole file, since a name such as `16:9` looks numbered by itself."""
    found = [match for match in map(_NUMBERED.fullmatch, lines) if match]
    numbers, plain = {int(match[1]) for match in found}, len(lines) - len(found)
    has_words = any(character.isalpha() for match in found for character in match[2])
    counts_up = len(found) > 1 and numbers == set(range(1, len(found) + 1))
    if 0 in numbers or has_words and not plain:
        return True
    if counts_up and (not plain or has_words and plain <= len(found)):
        return True
    are_ratios = plain and not has_words and not counts_up
    if not found or plain > len(found) or are_ratios:
        return False
    raise DataError(
        f"{path}: {found[0][0][:60]!r} may be a name, or a class's number and its name. Write "
        "every line as NUMBER:NAME, starting with class 0, and remove any title."
    )


def _unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', name) else name
