"""Text files that name the classes."""

import re
from pathlib import Path
from typing import Dict

from gradwire.errors import DataError
from gradwire.pipelines.classification.values import MAX_CLASSES
from gradwire.pipelines.text_tables import read_text

_NUMBERED = re.compile(r'"?([0-9]+)"?\s*[:\t,;|]\s*(.*)')


def read_class_names(path: Path) -> Dict[int, str]:
    """From lines such as `0:cat`, or from one name a line. Empty if there is no such file."""
    if not path.is_file():
        return {}
    lines = (line.strip("\ufeff").strip() for line in read_text(path).splitlines())
    filled = [(number, line) for number, line in enumerate(lines, 1) if line]
    filled = [(number, line) for number, line in filled if not re.match(r"#(\s|$)", line)]
    if not any(_NUMBERED.fullmatch(line) for _, line in filled):
        return {label: line for label, (_, line) in enumerate(filled)}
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
        label, name = int(match[1]), match[2].strip('"')
        if names.setdefault(label, name) != name:
            raise DataError(f"{path}, line {number}: class {label} is already {names[label]!r}.")
    return names
