"""Keeps a second job out of a model directory. The kernel frees the lock of a job that dies."""

import errno
import os
import time
import weakref
from pathlib import Path
from typing import Optional, Tuple

from gradwire.errors import UsageError
from gradwire.files import try_lock

FILE_NAME = "lock"

# The ranks of a job that was just killed take a moment to go.
_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.2

_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


class Lock:
    """Held for as long as anything refers to it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)


# By the file's identity, since a process may use one directory in several sessions.
_held: "weakref.WeakValueDictionary[Tuple[int, int], Lock]" = weakref.WeakValueDictionary()


def acquire(directory: Path) -> Optional[Lock]:
    """Makes the directory. None where it cannot be written, and so needs no lock."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = Lock(os.open(directory / FILE_NAME, os.O_WRONLY | os.O_CREAT, 0o666))
    except OSError as error:
        if error.errno in _READ_ONLY and directory.is_dir() and not os.access(directory, os.W_OK):
            return None
        raise
    status = os.fstat(lock.descriptor)
    identity = status.st_dev, status.st_ino
    held = _held.get(identity)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while held is None and not try_lock(lock.descriptor, directory):
        if time.monotonic() > deadline:
            raise UsageError(
                f"Another job is training in {directory}. Use another model directory."
            )
        time.sleep(_POLL_SECONDS)
    return _held.setdefault(identity, lock)
