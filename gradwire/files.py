"""File handling that stays correct under any name, on a failing disk, and when a process dies."""

import contextlib
import csv
import errno
import fcntl
import glob
import hashlib
import io
import json
import os
import re
import shlex
from pathlib import Path
from typing import (
    Any,
    BinaryIO,
    Callable,
    Dict,
    Iterable,
    Iterator,
    List,
    Optional,
    Sequence,
    Union,
)

from gradwire.errors import DataError, TrainingError, UsageError, warn

LARGEST_STORED, _DEEPEST = 32 << 20, 32
_JSON_TOKENS = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)(\s*:)?|([][{}])')

_FORMULA_STARTS = ("=", "+", "-", "@")

# Trying again changes none of these.
_LASTING_ERRORS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM),
    *(errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP),
)


class StorageError(TrainingError):
    """The system has refused to read or write. It says nothing about what a file holds."""

    @property
    def may_pass(self) -> bool:
        # By the text, which is all that TensorFlow and the other ranks pass on.
        return not any(os.strerror(number) in str(self) for number in _LASTING_ERRORS)


@contextlib.contextmanager
def reporting_storage_errors(default_place: object) -> Iterator[None]:
    """Turns an `OSError` into a `StorageError` that names the file, or else `default_place`."""
    try:
        yield
    except OSError as error:
        if error.strerror is None:
            raise
        place = error.filename or default_place
        raise StorageError(f"Cannot use {place}: {error.strerror}.") from None


def user_path(path: Union[str, "os.PathLike[str]"]) -> Path:
    """Expands `~` as a shell does: `./~` and `~nobody_of_this_name` are ordinary names."""
    return Path(os.path.expanduser(path))


def as_argument(path: object) -> str:
    """A path as it must be typed after a flag."""
    return shlex.quote(f"./{path}" if str(path).startswith(("-", "~")) else str(path))


def paths_matching(pattern: Path) -> List[Path]:
    """As much of `pattern` as exists is taken literally, and the rest as a glob pattern."""
    start = next(path for path in [pattern, *pattern.parents] if os.path.exists(path))
    escaped = Path(glob.escape(str(start))) / pattern.relative_to(start)
    return [Path(name) for name in glob.glob(str(escaped), recursive=True)]


def names_something(path: Path) -> bool:
    """Whether it exists, or is a pattern that matches a file."""
    return path.exists() or bool(paths_matching(path))


def is_address(text: str) -> bool:
    """Such as gs://bucket/data."""
    return bool(re.match(r"[a-z][a-z0-9]+://", text))


def gradwire_home() -> Path:
    """The folder, shared between checkouts, that holds the private stack and the compiled ops."""
    return user_path(os.environ.get("GRADWIRE_HOME") or "~/.cache/gradwire").absolute()


def try_lock(descriptor: int, folder: Path) -> bool:
    """Takes a file's lock, or returns False if another holds it. It ends with its holder.

    Where the file system has no locks, as on some Lustre and NFS mounts, this warns and goes on.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        warn(f"{folder} cannot be locked ({error.strerror}), so keep other jobs out.")
    return True


@contextlib.contextmanager
def file_lock(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds an exclusive lock. `on_wait` is called once before blocking on another holder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as handle:
        if not try_lock(handle.fileno(), path.parent):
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
    except OSError as error:
        if error.strerror and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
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


def write_stored(path: Path, version: int, fields: Dict[str, Any]) -> None:
    """Writes a JSON object with its format's version."""
    write_text(path, json.dumps({"version": version, **fields}, indent=2) + "\n")


class MalformedFile(DataError):
    """A stored file that is not in its format."""


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns the errors that missing or mistyped fields cause into a `MalformedFile`."""
    try:
        yield
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise MalformedFile(f"{path} cannot be read: {error}.") from None


def read_stored(
    path: Path, newest: int, unstated: Optional[int] = None
) -> Optional[Dict[str, Any]]:
    """Undoes `write_stored`, or returns None if there is no file. Refuses a later release's.

    `unstated` is the version of a file that has none, where people may write one.
    """
    try:
        with path.open("rb") as handle:
            content = handle.read(LARGEST_STORED + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        failure = StorageError(f"{path} cannot be read: {error.strerror}.")
        raise (failure if failure.may_pass else DataError(str(failure))) from None
    with parsing(path):
        if len(content) > LARGEST_STORED:
            raise ValueError(f"it is larger than {LARGEST_STORED >> 20} MiB")
        if unstated is not None:
            _refuse_deep_nesting(content.decode(json.detect_encoding(content)))
        fields: Dict[str, Any] = json.loads(content)
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")
        version = fields.pop("version", unstated)
        if not isinstance(version, int):
            raise ValueError('its "version" must be a whole number')
        if version > newest:
            raise DataError(
                f"{path} has format version {version}, and this gradwire reads up to {newest}. "
                "Upgrade gradwire."
            )
    return fields


def _refuse_deep_nesting(text: str) -> None:
    """Python would run out of stack, and not say where."""
    depth, key = 0, "it"
    for token in _JSON_TOKENS.finditer(text):
        string, colon, bracket = token.groups()
        if colon and depth <= 2:
            key = string[:80]
        elif bracket:
            depth += 1 if bracket in "[{" else -1
        if depth > _DEEPEST:
            raise ValueError(f"{key} is nested more than {_DEEPEST} levels deep")
