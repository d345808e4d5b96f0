"""File handling that stays correct when a process is killed or started twice."""

import contextlib
import csv
import fcntl
import hashlib
import io
import os
from pathlib import Path
from typing import BinaryIO, Callable, Iterable, Iterator, Optional, Sequence

from gradwire.errors import DataError

_FORMULA_STARTS = ("=", "+", "-", "@")


def gradwire_home() -> Path:
    """The folder, shared between checkouts, that holds the private stack and the compiled ops."""
    return Path(os.environ.get("GRADWIRE_HOME") or "~/.cache/gradwire").expanduser().absolute()


@contextlib.contextmanager
def file_lock(path: Path, on_wait: Optional[Callable[[], None]] = None) -> Iterator[None]:
    """Holds an exclusive lock, which the kernel releases if the holder dies.

    `on_wait` is called once before blocking on another holder, and may raise instead.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if on_wait:
                on_wait()
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` only once it is whole and on disk."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as handle:
            yield handle
            handle.flush()
            os.fsync(handle.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    """Replaces `path` atomically with UTF-8 text."""
    with atomic_write(path) as handle:
        handle.write(text.encode("utf-8", "backslashreplace"))


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows([as_text(cell) for cell in row] for row in rows)
    write_text(path, text.getvalue())


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as handle:
        for block in iter(lambda: handle.read(1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()


def require_known_version(path: Path, version: int, newest: int) -> None:
    """Refuses a stored file that a later release wrote."""
    if version > newest:
        raise DataError(
            f"{path} has format version {version}, and this gradwire reads up to {newest}. "
            "Upgrade gradwire."
        )
