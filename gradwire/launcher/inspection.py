"""Runs on each remote host before a job, and says what keeps the host from taking part."""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import List, Optional

from gradwire.errors import GradwireError, SetupError
from gradwire.launcher.network import addresses_on
from gradwire.runtime.requirements import check_stack
from gradwire.stack.choice import own_stack
from gradwire.stack.packages import Requirements, distributions_in

# Starts the line that names a fault, among whatever a login prints.
ANSWER = "gradwire-inspection:"
INSTALL = "--install"

_PACKAGE = Path(__file__).absolute().parents[1]


def source_digest() -> str:
    """Ranks that run different code can hang or disagree, even under one version number."""
    digest = hashlib.sha256()
    for folder, folders, files in os.walk(_PACKAGE, followlinks=True):
        folders[:] = sorted(name for name in folders if name.isidentifier())
        for name in sorted(files):
            if name.endswith((".py", ".cc", ".h")) and not name.startswith("."):
                digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


def _inspect(digest: str, folder: str, script: Optional[str], interface: Optional[str]) -> None:
    """Takes what the launcher's host has, and the others need."""
    if source_digest() != digest:
        raise SetupError(f"Its {_PACKAGE} differs from this host's. Copy this one there.")
    check_stack()
    addresses_on(interface)
    if script and not os.path.exists(script):
        raise SetupError(f"It lacks {script}. Copy the script there, to the same path.")
    try:
        # mpirun would fall back on the home folder, and relative paths would lead elsewhere.
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise SetupError(f"It lacks the working folder, {folder}: {error.strerror}.") from None


def _install(file: str, folder: str, distributions: List[str]) -> None:
    """Takes what `--requirements` has installed on the launcher's host, and where."""
    if not os.path.exists(file):
        raise SetupError(f"It lacks {file}. Copy the file there, to the same path.")
    stack, wanted = own_stack(), Requirements(file)
    if wanted.folder(stack) not in Path(folder).parents:
        raise SetupError(
            f"Its {file}, a file named there, or the packages of its stack differ from this host's."
        )
    differing = set(distributions_in(wanted.install(stack))) ^ set(distributions)
    if differing:
        raise SetupError(
            f"Its pip has chosen other versions than this host's: {', '.join(sorted(differing))}. "
            f"Pin them in {file}."
        )


if __name__ == "__main__":
    try:
        if sys.argv[1] == INSTALL:
            _install(*json.loads(sys.argv[2]))
        else:
            _inspect(*json.loads(sys.argv[1]))
    except GradwireError as fault:
        print(ANSWER + " ".join(str(fault).splitlines()))
        sys.exit(fault.exit_code)
