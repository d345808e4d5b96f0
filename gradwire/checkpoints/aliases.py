"""Names under which TensorFlow finds a checkpoint, whatever its own is.

TensorFlow reads a checkpoint's prefix as a glob pattern to find its files, and then as a name to
open them, so escaping cannot help. It also takes only UTF-8.
"""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import Iterator

import tensorflow.compat.v1 as tf

# `*` and `?` match themselves, and surrogates stand for bytes that are not UTF-8.
_MISREAD = re.compile(r"[\[\\\ud800-\udfff]")


def is_misread(path: object) -> bool:
    """Whether TensorFlow by itself finds no checkpoint under this name."""
    return bool(_MISREAD.search(str(path)))


@contextlib.contextmanager
def directory_alias(directory: Path) -> Iterator[Path]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def prefix_alias(prefix: str) -> Iterator[str]:
    """For reading. The last part of `prefix` is anybody's choice too."""
    directory, name = Path(prefix).parent, Path(prefix).name
    with contextlib.ExitStack() as stack:
        if is_misread(name):
            links = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gradwire-")))
            for path in directory.absolute().iterdir():
                if path.name.startswith(name):
                    (links / f"linked{path.name[len(name) :]}").symlink_to(path)
            directory, name = links, "linked"
        yield str(stack.enter_context(directory_alias(directory)) / name)


def cause_of(error: Exception) -> str:
    """What the system said, without the alias and the graph's nodes that TensorFlow adds."""
    if not isinstance(error, tf.errors.OpError):
        return getattr(error, "strerror", None) or str(error)
    # Saver puts advice before the cause, and the node and its stack come after it.
    lines = error.message.split("Original error:")[-1].strip().splitlines() or [""]
    return re.sub(r"/proc/self/fd/[0-9]+/?", "", lines[0].rsplit("; ", 1)[-1]).rstrip(".")
