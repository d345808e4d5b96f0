"""Installs PyTorch beside the stack, for benchmarks alone, and runs pytorch_steps.py with it.

The command line imports this module, so it needs no stack.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Dict, Optional, Sequence

from gradwire.errors import GradwireError, SetupError
from gradwire.files import gradwire_home
from gradwire.launcher.namespaces import INTERFACE, EmulatedHosts
from gradwire.stack.installation import Installation, InstallStage

VERSION = "2.13.0"
HOOKS = ("dense", "fp16", "PowerSGD")

_SCRIPT = Path(__file__).with_name("pytorch_steps.py")
# What gradwire does for its own ranks.
_ALLOCATOR = {f"MALLOC_{name}_THRESHOLD_": str(2**30) for name in ("TRIM", "MMAP")}


def ensure_pytorch() -> None:
    """With the host's Python, since the stack's is too old. A failure leaves PyTorch out."""
    try:
        _installation().complete(f"Installing PyTorch {VERSION} for this benchmark, once.")
    except SetupError as error:
        print(f"{error}\nSo PyTorch is not measured.", file=sys.stderr)


def step_seconds(
    hooks: Sequence[str], hosts: Optional[EmulatedHosts], ranks: int
) -> Dict[str, float]:
    """By hook, with one rank on each host, or else all on this one. Empty without PyTorch."""
    if not _installation().is_complete():
        return {}
    environ = {name: value for name, value in os.environ.items() if "PYTHON" not in name}
    environ.update(_ALLOCATOR, GLOO_SOCKET_IFNAME=INTERFACE if hosts else "lo")
    with tempfile.TemporaryDirectory() as folder:
        out, processes = Path(folder, "seconds.json"), []
        try:
            for rank in range(ranks):
                words = [_python(), "-I", "-W", "ignore", _SCRIPT, out, rank, ranks, *hooks]
                command = hosts.command(rank, *words) if hosts else list(map(str, words))
                processes.append(subprocess.Popen(command, env=environ))
            if any(process.wait(timeout=900) for process in processes):
                raise GradwireError("PyTorch's ranks failed.")
        finally:
            for process in processes:
                process.kill()
        return dict(json.loads(out.read_text()))


def _python() -> Path:
    return Path(os.path.realpath(gradwire_home()), f"pytorch-{VERSION}", "env", "bin", "python")


def _installation() -> Installation:
    prefix = _python().parents[1]
    commands = [
        [sys.executable, "-m", "venv", str(prefix)],
        [str(_python()), "-m", "pip", "install", f"torch=={VERSION}", "numpy"],
    ]
    # PyPI's build brings CUDA along.
    step = InstallStage("PyTorch", commands, os.environ, clears=[prefix], needs_bytes=8 * 10**9)
    return Installation(prefix.parent, [step])
