"""Reads --hosts: a list such as `a:2,b:2`, or a host file of Open MPI, Horovod, MPICH or PBS."""

import itertools
import os
import re
from pathlib import Path
from typing import Dict, Iterable, Iterator, List, NamedTuple, Optional, Tuple

from gradwire.errors import UsageError
from gradwire.text import MIB, read_text

# Nothing that ssh could take for an option, or a shell for anything but a word.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_ENTRY = re.compile(
    r"(?P<name>[^\s:]+)(?:(?:\s*:\s*|\s+(?=\d))(?P<slots>[^\s:]*))?"
    r"(?P<fields>(?:\s+(?:slots|cpu|count|max[_-]slots|port)\s*=\s*[^\s:]*)*)",
    re.IGNORECASE,
)
_FIELD = re.compile(r"([\w-]+)\s*=\s*(\S*)")
_RANGES = re.compile(r"\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]")
_COMMA = re.compile(r",(?![\d,-]*\])")  # Outside a range's brackets.
_LIKE_A_FILE = re.compile(r".*/.*|.*\.(txt|cfg|conf|list)|hosts|(host|machine|node)file")
_MOST_SLOTS = 4096
_MOST_IN_A_RANGE = 100_000
_MOST_BYTES = 4 * MIB


class Host(NamedTuple):
    name: str
    """As `[user@]address[:port]`."""
    slots: int

    @property
    def login(self) -> str:
        return self.name.partition(":")[0]

    @property
    def address(self) -> str:
        return self.login.rpartition("@")[2]

    @property
    def port(self) -> Optional[str]:
        return self.name.partition(":")[2] or None


def host_file_in(text: str) -> Optional[str]:
    """None if the text is a list of hosts."""
    path = os.path.expanduser(text)
    is_file = os.path.exists(path) and not os.path.isdir(path)
    return path if is_file or _LIKE_A_FILE.fullmatch(text) else None


def read_hosts(text: str) -> Tuple[Host, ...]:
    """The hosts in order. A name without a count has one slot, and repeated names add up."""
    path = host_file_in(text)
    if path:
        return read_host_file(path)
    where = f"--hosts {text!r}"
    hosts = _hosts_of((where, entry) for entry in _COMMA.split(text))
    if not hosts:
        raise UsageError(f"{where} names no host.")
    return hosts


def read_host_file(path: str, may_be_empty: bool = False) -> Tuple[Host, ...]:
    hosts = _hosts_of(_entries_in(Path(path)))
    if not hosts and not may_be_empty:
        raise UsageError(f"{path} names no host.")
    return hosts


def expand_ranges(place: str, text: str) -> List[str]:
    """The names in a list as Slurm writes it, such as `gpu[08-10,12],big`."""
    names: List[str] = []
    for entry in _COMMA.split(text):
        pieces = _RANGES.split(entry)
        choices = [_numbers(place, piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        combined = map("".join, itertools.product(*choices))
        names += _at_most(place, combined)
    return names


def _numbers(place: str, ranges: str) -> List[str]:
    bounds = [(each.split("-")[0], each.split("-")[-1]) for each in ranges.split(",")]
    if any(int(first) > int(last) for first, last in bounds):
        raise UsageError(f"{place}: the range [{ranges[:80]}] runs backwards.")
    numbers = (
        str(number).zfill(len(first))
        for first, last in bounds
        for number in range(int(first), int(last) + 1)
    )
    return _at_most(place, numbers)


def _at_most(place: str, names: Iterable[str]) -> List[str]:
    first = list(itertools.islice(names, _MOST_IN_A_RANGE + 1))
    if len(first) > _MOST_IN_A_RANGE:
        raise UsageError(f"{place}: a range may name {_MOST_IN_A_RANGE:,} hosts.")
    return first


def _entries_in(path: Path) -> Iterator[Tuple[str, str]]:
    # Only comments may hold more than ASCII, so their encoding does not matter.
    text = read_text(path, _MOST_BYTES, errors="replace").content
    for number, line in enumerate(text.split("\n"), 1):
        for entry in _COMMA.split(line.partition("#")[0]):
            yield f"{path}, line {number}", entry


def _parse(place: str, entry: str) -> Iterator[Host]:
    found = _ENTRY.fullmatch(entry)
    if not found:
        raise UsageError(f"{place}: {entry[:80]!r} is not like `name`, `name:2` or `name slots=2`.")
    fields = [(key.lower(), value) for key, value in _FIELD.findall(found["fields"])]
    fields += [("slots", found["slots"])] if found["slots"] is not None else []
    for key, value in fields:
        what, most = ("port", 65535) if key == "port" else ("slots", _MOST_SLOTS)
        if not re.fullmatch(r"[0-9]{1,9}", value) or not 1 <= int(value) <= most:
            raise UsageError(
                f"{place}: the {what} of {found['name'][:80]} must be a whole number from 1 to "
                f"{most}, not {value!r}."
            )
    slots = min((int(value) for key, value in fields if key != "port"), default=1)
    port = dict(fields).get("port")
    for login in expand_ranges(place, found["name"]):
        parts = login.split("@", 1)
        if not all(map(_NAME.fullmatch, parts)) or parts[-1].isdigit():
            raise UsageError(f"{place}: {login[:80]!r} is not a host name or an IPv4 address.")
        yield Host(f"{login}:{int(port)}" if port else login, slots)


def _hosts_of(entries: Iterable[Tuple[str, str]]) -> Tuple[Host, ...]:
    totals: Dict[str, Host] = {}
    for place, entry in entries:
        if not entry.strip():
            continue
        for host in _parse(place, entry.strip()):
            earlier = totals.get(host.address.lower(), Host(host.name, 0))
            if earlier.name.lower() != host.name.lower():
                raise UsageError(
                    f"{place}: {host.address} was listed before with another user or port. "
                    "Open MPI needs a name for each, which ~/.ssh/config can give."
                )
            totals[host.address.lower()] = Host(earlier.name, earlier.slots + host.slots)
    return tuple(totals.values())
