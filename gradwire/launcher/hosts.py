"""Reads --hosts: a list such as `a:2,b:2`, or a host file of Open MPI, Horovod, MPICH or PBS."""

import os
import re
from pathlib import Path
from typing import Dict, Iterable, Iterator, NamedTuple, Tuple

from gradwire.errors import UsageError
from gradwire.text import MIB, read_text

# Nothing that ssh could take for an option, or a shell for anything but a word.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_ENTRY = re.compile(
    r"(?P<name>[^\s:]+)"
    r"(?:(?:\s*:\s*|\s+(?:slots|cpu|count)\s*=\s*|\s+(?=\d))(?P<slots>[^\s:]*))?"
    r"(?:\s+max[_-]slots\s*=\s*(?P<most>\S*))?",
    re.IGNORECASE,
)
_LIKE_A_FILE = re.compile(r".*/.*|.*\.(txt|cfg|conf|list)|hosts|(host|machine|node)file")
_MOST_SLOTS = 4096
_MOST_BYTES = 4 * MIB


class Host(NamedTuple):
    name: str
    slots: int


def read_hosts(text: str) -> Tuple[Host, ...]:
    """The hosts in order. A name without a count has one slot, and repeated names add up."""
    path = os.path.expanduser(text)
    if os.path.exists(path) and not os.path.isdir(path) or _LIKE_A_FILE.fullmatch(text):
        where, entries = text, _entries_in(Path(path))
    else:
        where = f"--hosts {text!r}"
        entries = ((where, entry) for entry in text.split(","))
    hosts = _added_up(_parse(place, entry.strip()) for place, entry in entries if entry.strip())
    if not hosts:
        raise UsageError(f"{where} names no host.")
    return hosts


def _entries_in(path: Path) -> Iterator[Tuple[str, str]]:
    # Only comments may hold more than ASCII, so their encoding does not matter.
    text = read_text(path, _MOST_BYTES, errors="replace").content
    for number, line in enumerate(text.split("\n"), 1):
        for entry in line.partition("#")[0].split(","):
            yield f"{path}, line {number}", entry


def _parse(place: str, entry: str) -> Host:
    found = _ENTRY.fullmatch(entry)
    if not found:
        raise UsageError(f"{place}: {entry[:80]!r} is not like `name`, `name:2` or `name slots=2`.")
    name = found["name"]
    if "@" in name:
        raise UsageError(f"{place}: {name!r} has a user name. Give that in ~/.ssh/config.")
    if not _NAME.fullmatch(name) or name.isdigit():
        raise UsageError(f"{place}: {name[:80]!r} is not a host name or an IPv4 address.")
    counts = [count for count in (found["slots"], found["most"]) if count is not None]
    for count in counts:
        if not re.fullmatch(r"[0-9]{1,9}", count) or not 1 <= int(count) <= _MOST_SLOTS:
            raise UsageError(
                f"{place}: the slots of {name} must be a whole number from 1 to {_MOST_SLOTS}, "
                f"not {count!r}."
            )
    return Host(name, min(map(int, counts), default=1))


def _added_up(hosts: Iterable[Host]) -> Tuple[Host, ...]:
    totals: Dict[str, Host] = {}
    for host in hosts:
        earlier = totals.get(host.name.lower(), Host(host.name, 0))
        totals[host.name.lower()] = Host(earlier.name, earlier.slots + host.slots)
    return tuple(totals.values())
