"""A Python that has the stack, and how to start a process in it."""

import os
import re
import shutil
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Sequence

from gradwire.runtime.environment import without_defaults
from gradwire.runtime.processes import run_forwarding_signals

_BOOT = Path(__file__).absolute().with_name("boot")

# Settings meant for the host's Python or MPI, which would mislead the private ones.
_HOST_ONLY = ("PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV", "OPAL_PREFIX")
_OF_ANOTHER_PYTHON = re.compile(r"/python(?!3\.7/)[\d.]*/(site|dist)-packages")


class Stack(NamedTuple):
    python: Path
    is_private: bool
    packages: Optional[Path] = None
    """The site-packages folder that `--requirements` adds."""
    loopback_library: str = ""
    """Preloaded into mpirun, it keeps that from listening beyond this host."""

    def mpirun(self) -> Optional[str]:
        """The mpirun beside the Python, or else the one on PATH."""
        return shutil.which("mpirun", path=self._search_path())

    def command(self, python_args: Sequence[str]) -> List[str]:
        """Runs `script.py ...`, `-m module ...` or `-c code ...` in a tuned, quiet process."""
        return [str(self.python), str(_BOOT / "start.py"), *python_args]

    def shielded(self, program: str) -> List[str]:
        """Runs a program with SIGTERM blocked."""
        return [str(self.python), "-I", "-S", str(_BOOT / "shielded.py"), program]

    def environment(self) -> Dict[str, str]:
        """The user's environment, with the stack's programs and gradwire within reach."""
        environ = without_defaults(os.environ)
        environ["PATH"] = self._search_path()
        entries = environ.get("PYTHONPATH", "").split(os.pathsep)
        entries = [entry for entry in entries if entry and not entry.endswith("/stack/boot")]
        if self.is_private:
            for name in _HOST_ONLY:
                environ.pop(name, None)
            environ["PYTHONNOUSERSITE"] = "1"
            environ["GRADWIRE_USER_PATH"] = os.pathsep.join(
                os.path.abspath(entry) for entry in entries if not _OF_ANOTHER_PYTHON.search(entry)
            )
            entries = []
        if self.packages:
            environ["GRADWIRE_PACKAGES"] = str(self.packages)
        environ["PYTHONPATH"] = os.pathsep.join([str(_BOOT), *entries])
        return environ

    def run(self, python_args: Sequence[str]) -> int:
        """Runs one process on this one's terminal, and returns its exit code."""
        return run_forwarding_signals(self.command(python_args), self.environment())

    def _search_path(self) -> str:
        entries = [str(self.python.parent), *os.environ.get("PATH", os.defpath).split(os.pathsep)]
        return os.pathsep.join(dict.fromkeys(entries))
