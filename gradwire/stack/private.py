"""The private stack: what goes into it, where it lives, and how it is built."""

import hashlib
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Dict, List, Sequence

from gradwire.errors import SetupError
from gradwire.files import gradwire_home
from gradwire.runtime.cores import cores_per_rank
from gradwire.runtime.placement import ALONE
from gradwire.stack.installation import Installation, Step
from gradwire.stack.interpreter import Stack

LOCKS = Path(__file__).absolute().with_name("locks")

_GIGABYTE = 10**9
_MOST_COMPILERS = 8

# The user's settings for other builds. Those that say where and how to download are kept.
_MISLEADING = re.compile(
    r"PYTHON.*|CONDA.*|VIRTUAL_ENV|HOROVOD_.*|OMPI_.*|OPAL_.*|PMIX?_.*|MPI.*|CMAKE_.*"
    r"|CC|CXX|CPP|LD|(C|CXX|CPP|LD)FLAGS|CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH"
    r"|PIP_(TARGET|PREFIX|ROOT|PYTHON|CONSTRAINT|REQUIREMENT|(NO|ONLY)_BINARY|DRY_RUN)"
)

# The compilers of conda-forge are chosen and configured by its activation scripts.
_ACTIVATED = 'for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script"; done; "$@"'

_IMPORTS = (
    "import horovod.tensorflow as hvd, mpi4py, PIL.Image, pytest, skimage, "
    "tf_slim; assert hvd.mpi_built(), 'Horovod was built without MPI'"
)


def private_folder() -> Path:
    """Named by the pinned versions, so that checkouts which agree on them share one stack."""
    pins = [pin for name in ("conda", "pip", "compiled") for pin in read_lock(name)]
    digest = hashlib.sha256("\n".join(pins).encode()).hexdigest()[:12]
    return Path(os.path.realpath(gradwire_home())) / "stacks" / digest


def with_compilers(command: Sequence[str]) -> List[str]:
    """Runs a command with the private stack's compilers, since the host may have none."""
    prefix = f"CONDA_PREFIX={private_folder() / 'env'}"
    return ["env", prefix, "bash", "-c", _ACTIVATED, "activated", *command]


def read_lock(name: str) -> List[str]:
    lines = (LOCKS / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def ensure_private_stack(verify: bool = False) -> Stack:
    """Returns the private stack, building what is missing.

    With `verify`, a finished stack is tried out, which takes seconds, and rebuilt if it fails.
    """
    folder = private_folder()
    stack = Stack(folder / "env" / "bin" / "python", is_private=True)
    installation = Installation(folder, _steps(folder, stack))
    if installation.is_complete() and not _is_sound(stack, verify):
        print(f"gradwire: the stack in {folder} is damaged.", file=sys.stderr)
        installation.forget()
    if not installation.is_complete():
        _check_host(folder)
        installation.complete(
            f"Setting up Python 3.7, TensorFlow 1.15, Open MPI and Horovod in {folder}. "
            "This happens once, and takes a few minutes."
        )
    return stack


def _is_sound(stack: Stack, verify: bool) -> bool:
    if not (stack.python.exists() and stack.python.with_name("mpirun").exists()):
        return False
    if not verify:
        return True
    trial = subprocess.run(_trial(stack), env=_build_environment(), capture_output=True)
    return trial.returncode == 0


def _trial(stack: Stack) -> List[str]:
    return [str(stack.python), "-I", "-c", _IMPORTS]


def _check_host(folder: Path) -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise SetupError(
            f"The stack needs Linux on x86-64, and this is {platform.system()} on "
            f"{platform.machine()}."
        )
    if re.search(r"[\s:;,'\"$]", str(folder)):
        raise SetupError(
            f"The stack's compilers cannot work in {str(folder)!r}. Set GRADWIRE_HOME to a path "
            "without spaces, quotes or any of : ; , $"
        )


def _steps(folder: Path, stack: Stack) -> List[Step]:
    prefix = folder / "env"
    host = _build_environment()
    inside = {
        **host,
        "PATH": os.pathsep.join([str(prefix / "bin"), host.get("PATH", os.defpath)]),
        "CONDA_PREFIX": str(prefix),
        "PYTHONNOUSERSITE": "1",
        "MAKEFLAGS": host.get("MAKEFLAGS", f"-j{min(cores_per_rank(ALONE), _MOST_COMPILERS)}"),
        **{f"HOROVOD_WITH_{part}": "1" for part in ("TENSORFLOW", "MPI", "GLOO")},
        **{f"HOROVOD_WITHOUT_{part}": "1" for part in ("PYTORCH", "MXNET")},
    }
    # A cached wheel may have been compiled against another MPI, and a package that a cut-off
    # attempt left half installed must be written again.
    options = ["--no-deps", "--no-cache-dir", "--ignore-installed", "--no-warn-script-location"]
    pip = [str(stack.python), "-m", "pip", "install", "--no-build-isolation", *options]
    compiling = with_compilers([*pip, "--verbose", "--no-binary", ":all:"])
    return [
        conda_step("Python 3.7, Open MPI and a compiler", "conda", folder, 4 * _GIGABYTE),
        Step(
            "TensorFlow and the other Python packages",
            [[*pip, *read_lock("pip")]],
            inside,
            needs_bytes=2 * _GIGABYTE,
        ),
        Step(
            "Compiling Horovod and mpi4py (the long step)",
            [[*compiling, *read_lock("compiled")]],
            inside,
            needs_bytes=_GIGABYTE,
        ),
        Step("Checking", [[str(stack.python), "-m", "pip", "check"], _trial(stack)], inside),
    ]


def conda_step(title: str, lock: str, folder: Path, needs_bytes: int) -> Step:
    """Installs a lock file's packages in `env`, inside an installation's folder."""
    prefix, downloads = folder / "env", folder / "tmp"
    installer = str(downloads / "installer")
    # --target leaves the host alone, so it is allowed where the system manages Python. The wheel
    # for 3.8 is built on the stable ABI, and serves every host.
    wheel = ["--only-binary", ":all:", "--python-version", "3.8", "--ignore-requires-python"]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", *wheel]
    script = str(LOCKS.with_name("conda_install.py"))
    arguments = [installer, str(LOCKS / f"{lock}.txt"), str(prefix), str(downloads)]
    commands = [
        [*pip, "--target", installer, *read_lock("installer")],
        [sys.executable, "-I", script, *arguments],
    ]
    return Step(title, commands, _build_environment(), clears=[prefix], needs_bytes=needs_bytes)


def _build_environment() -> Dict[str, str]:
    environ = {name: value for name, value in os.environ.items() if not _MISLEADING.fullmatch(name)}
    # Set, not just removed, so that they overrule pip's configuration files too.
    environ.update(PIP_USER="0", PIP_REQUIRE_VIRTUALENV="0", PIP_REQUIRE_HASHES="0")
    environ.update(PIP_DISABLE_PIP_VERSION_CHECK="1", PIP_NO_INPUT="1", PIP_PROGRESS_BAR="off")
    if "SSL_CERT_FILE" in environ:
        environ.setdefault("PIP_CERT", environ["SSL_CERT_FILE"])
    return environ
