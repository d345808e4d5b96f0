"""oneDNN, the one part of the private stack that a job can do without."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Optional

from gradwire.errors import SetupError, tell
from gradwire.stack.installation import Installation
from gradwire.stack.private import conda_step, is_in_private_stack, private_folder

_FOLDER = "onednn"  # Within the stack's prefix.
_OLDEST_GLIBC = (2, 28)


def ensure_onednn(tries_again: bool = False) -> None:
    """Installs it into the private stack. A failure is remembered, since it may take a while."""
    folder = private_folder() / "env" / _FOLDER
    if _glibc_fault() or ((folder / "failed").exists() and not tries_again):
        return
    installation = _installation(folder)
    try:
        if installation.is_complete() and not _has_library(folder):
            installation.forget()
        installation.complete("Adding oneDNN, for fast convolutions.")
    except SetupError as error:
        cause = str(error).splitlines()[0]
        tell(
            f"gradwire: going on with TensorFlow's slower kernels. {cause} "
            "`gradwire setup` tries again."
        )
        with contextlib.suppress(OSError):
            (folder / "failed").touch()


def onednn_prefix() -> Optional[Path]:
    """Holds `include` and `lib`. None if the running Python's stack has no oneDNN."""
    folder = Path(os.path.realpath(sys.base_prefix)) / _FOLDER
    is_installed = _installation(folder).is_complete() and _has_library(folder)
    return folder / "env" if is_installed and _glibc_fault() is None else None


def why_no_onednn() -> str:
    if not is_in_private_stack(Path(sys.base_prefix)):
        return "oneDNN comes only with the private stack"
    return _glibc_fault() or "oneDNN is not installed; `gradwire setup` adds it"


def _has_library(folder: Path) -> bool:
    return (folder / "env" / "lib" / "libdnnl.so").exists()


def _installation(folder: Path) -> Installation:
    return Installation(folder, [conda_step("oneDNN", "onednn", folder, 300_000_000)])


def _glibc_fault() -> Optional[str]:
    version = ""
    with contextlib.suppress(ValueError, OSError):
        version = (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2]
    if tuple(map(int, version.split(".")[:2] if version else ())) >= _OLDEST_GLIBC:
        return None
    return f"oneDNN needs glibc 2.28, and this host has {version or 'another C library'}"
