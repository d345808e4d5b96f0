"""Installs PyTorch beside the stack, for benchmarks alone, and runs pytorch_steps.py with it."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Dict, List, Sequence

from gradwire.errors import GradwireError, SetupError, tell
from gradwire.files import gradwire_home
from gradwire.launcher.namespaces import INTERFACE, EmulatedHosts
from gradwire.stack.installation import Installation, InstallStage

VERSION = "2.13.0"

_CHECKOUT = Path(__file__).parents[1]
_PREFIX = gradwire_home().resolve() / f"pytorch-{VERSION}" / "env"
_PYTHON = str(_PREFIX / "bin" / "python")
# The stack's Python is too old for PyTorch, so `bench` says which one has started it.
_HOST_PYTHON = os.environ.get("GRADWIRE_HOST_PYTHON", sys.executable)
_ENVIRON = {name: value for name, value in os.environ.items() if "PYTHON" not in name}
# The thresholds are those that gradwire gives its own ranks.
_VARIABLES = [f"MALLOC_{name}_THRESHOLD_={2**30}" for name in ("TRIM", "MMAP")]
_VARIABLES += [f"PYTHONPATH={_CHECKOUT}", f"GLOO_SOCKET_IFNAME={INTERFACE}"]
_STEPS = ["env", *_VARIABLES, _PYTHON, "-W", "ignore", "-m", "benchmarks.pytorch_steps"]
_LAYOUTS = ("channels_last", "contiguous_format")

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


def lone_commands(network: str) -> Dict[str, List[str]]:
    """For each way of training in one process. Each takes a --model-dir. Empty without PyTorch."""
    return {
        f"PyTorch {way}, {layout}": [*_STEPS, network, way, "--layouts", layout, "--seconds", "5"]
        for way in (("eager", "compiled") if _INSTALLATION.is_complete() else ())
        for layout in (_LAYOUTS if network == "unet" else _LAYOUTS[:1])
    }


def step_seconds(ways: Sequence[str], hosts: EmulatedHosts) -> Dict[str, float]:
    """Of the U-Net, with a rank on each host. Empty without PyTorch."""
    if not _INSTALLATION.is_complete():
        return {}
    processes = []
    with tempfile.TemporaryDirectory() as folder:
        words = [*_STEPS, "unet", *ways, "--layouts", *_LAYOUTS, "--model-dir", folder]
        try:
            for rank in range(len(hosts.names)):
                command = hosts.command(rank, *words, "--rank", rank, "--ranks", len(hosts.names))
                processes.append(subprocess.Popen(command, env=_ENVIRON))
            if any(process.wait(timeout=900) for process in processes):
                raise GradwireError("PyTorch's ranks failed.")
        finally:
            for process in processes:
                process.kill()
        seconds = json.loads(Path(folder, "result.json").read_text())["ways"]
    return {f"PyTorch {way}": each for way, each in seconds.items()}
