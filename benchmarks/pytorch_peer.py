"""Installs PyTorch beside the stack, for benchmarks alone, and runs pytorch_steps.py with it."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Dict, Optional, Sequence

from gradwire.errors import GradwireError, SetupError, tell
from gradwire.files import gradwire_home
from gradwire.launcher.namespaces import INTERFACE, EmulatedHosts
from gradwire.stack.installation import Installation, InstallStage

VERSION = "2.13.0"

_CHECKOUT = Path(__file__).parents[1]
_PREFIX = gradwire_home().resolve() / f"pytorch-{VERSION}" / "env"
_PYTHON = str(_PREFIX / "bin" / "python")
_STEPS = (_PYTHON, "-W", "ignore", "-m", "benchmarks.pytorch_steps")
# The stack's Python is too old for PyTorch, so `bench` says which one has started it.
_HOST_PYTHON = os.environ.get("GRADWIRE_HOST_PYTHON", sys.executable)
# The thresholds are those that gradwire gives its own ranks.
_ENVIRON = {
    **{name: value for name, value in os.environ.items() if "PYTHON" not in name},
    **{f"MALLOC_{name}_THRESHOLD_": str(2**30) for name in ("TRIM", "MMAP")},
}

_COMMANDS = [
    [_HOST_PYTHON, "-m", "venv", str(_PREFIX)],
    [_PYTHON, "-m", "pip", "install", f"torch=={VERSION}", "numpy"],
]
# PyPI's build brings CUDA along.
_STAGE = InstallStage("PyTorch", _COMMANDS, _ENVIRON, clears=[_PREFIX], needs_bytes=8 * 10**9)
_INSTALLATION = Installation(_PREFIX.parent, [_STAGE])


def install() -> None:
    try:
        _INSTALLATION.complete(f"Installing PyTorch {VERSION} for this benchmark, once.")
    except SetupError as error:
        tell(f"{error}\nSo PyTorch is not measured.")


def step_seconds(
    ways: Sequence[str], hosts: Optional[EmulatedHosts] = None, network: str = "unet"
) -> Dict[str, float]:
    """With a rank on each host, or else of one process. Empty without PyTorch."""
    if not _INSTALLATION.is_complete():
        return {}
    ranks, processes = len(hosts.names) if hosts else 1, []
    environ = {**_ENVIRON, "GLOO_SOCKET_IFNAME": INTERFACE, "PYTHONPATH": str(_CHECKOUT)}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "seconds.json")
        try:
            for rank in range(ranks):
                words = [*_STEPS, out, network, rank, ranks, *ways]
                command = hosts.command(rank, *words) if hosts else list(map(str, words))
                processes.append(subprocess.Popen(command, env=environ))
            if any(process.wait(timeout=1800) for process in processes):
                raise GradwireError("PyTorch's ranks failed.")
        finally:
            for process in processes:
                process.kill()
        return dict(json.loads(out.read_text()))
