"""Reads enough of a pip requirements file to know when it has changed. pip reads it for real."""

import hashlib
import os
import re
from pathlib import Path
from typing import Iterator, Sequence, Tuple
from urllib.parse import unquote, urlparse

from gradwire.errors import DataError, UsageError
from gradwire.files import file_sha256, is_address
from gradwire.text import read_text

_COMMENT = re.compile(r"(^|\s+)#.*")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_OPTION = re.compile(r"""(?<!\S)(--[a-z-]+|-[a-z])[=\s]*("[^"]*"|'[^']*'|(?!-)(?:\\.|\S)+)?""")
# As in `./a.whl[extra] ; marker`, or `a @ file:///a.whl`.
_AROUND_LOCATION = re.compile(r"^[\w.\[\], -]+@\s*(?=\w+:)|(\[[^/]*\])?(\s*;.*|\s+--.*)?$")
_ARCHIVES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def digest_of(path: Path) -> str:
    """Of what the file asks for, with the files that it includes and the archives that it names.

    Comments and the file's own place do not count. Addresses count by name, so nothing is fetched.
    """
    if not path.is_file():
        cause = "that is not a file" if path.exists() else "no such file"
        raise UsageError(f"--requirements {path}: {cause}.")
    return hashlib.sha256(ascii(list(_contents(path, ()))).encode()).hexdigest()


def _contents(path: Path, including: Sequence[Path]) -> Iterator[str]:
    for number, line in _lines(path):
        place = f"{path}, line {number}"
        yield line
        if not line.startswith("-"):
            yield from _archive_in(line, place)
            continue
        for option, quoted in _OPTION.findall(line):
            value = quoted[1:-1] if quoted[:1] in "'\"" else re.sub(r"\\(.)", r"\1", quoted)
            if option in ("-e", "--editable"):
                raise _may_change(place, value)
            if not value or is_address(value) and not value.startswith("file:"):
                continue
            named = path.parent / _local(value)
            if option in ("-f", "--find-links"):
                yield os.path.abspath(named if named.exists() else _local(value))
            elif option in ("-r", "--requirement", "-c", "--constraint"):
                if not named.is_file():
                    raise DataError(f"{place}: there is no file {named}.")
                if any(map(named.samefile, [*including, path])):
                    raise DataError(f"{place}: {value} includes itself.")
                yield from _contents(named, [*including, path])
                yield ""  # What follows is no longer the included file's.


def _lines(path: Path) -> Iterator[Tuple[int, str]]:
    """As pip sees them: joined at a backslash, without comments, and with variables filled in."""
    text = read_text(path, errors="replace")
    if "\ufffd" in text.content:
        raise DataError(f"{path} is not in UTF-8, so pip cannot read it. Save it as UTF-8.")
    joined = ""
    for number, line in enumerate([*text.content.split("\n"), ""], 1):
        if line.endswith("\\") and not _COMMENT.match(line):
            joined += line[:-1]
            continue
        line, joined = _COMMENT.sub("", joined + _COMMENT.sub("", line)).strip(), ""
        if line:
            yield number, _VARIABLE.sub(lambda name: os.environ.get(name[1]) or name[0], line)


def _archive_in(line: str, place: str) -> Iterator[str]:
    """The digest of the local file that a requirement names, if it names one."""
    location = _AROUND_LOCATION.sub("", line)
    if not ("/" in location or location.startswith(".") or location.endswith(_ARCHIVES)):
        return
    path = _local(location)  # pip takes it from the working folder.
    if os.path.isdir(path):
        raise _may_change(place, location)
    if os.path.isfile(path):
        yield file_sha256(path)


def _local(text: str) -> Path:
    return Path(unquote(urlparse(text).path) if text.startswith("file:") else text)


def _may_change(place: str, source: str) -> DataError:
    return DataError(
        f"{place}: {source} is source code, and a copy that is installed once would miss your "
        "edits. Put its folder on PYTHONPATH, or name a wheel of it."
    )
