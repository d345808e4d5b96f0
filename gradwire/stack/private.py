"""The private stack: what goes into it, where it lives, and how it is built."""

import hashlib
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Dict, List, Mapping, Optional, Pattern, Sequence

from gradwire.errors import SetupError, tell
from gradwire.files import gradwire_home, write_text
from gradwire.runtime.cores import cores_per_rank
from gradwire.runtime.placement import ALONE
from gradwire.stack.installation import Installation, InstallStage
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

# What pip would do while nothing else runs. No job imports a package's tests.
_COMPILE_MODULES = (
    "import compileall, re, site; "
    "compileall.compile_dir(site.getsitepackages()[0], rx=re.compile('/tests/'), quiet=2)"
)

# conda-forge turns UCX off, as its Open MPI comes without. The two layers that it replaces warn.
_USE_UCX = "s/^pml = ^ucx$/btl = ^openib,uct/"


def private_folder(gpu: Optional[bool] = None) -> Path:
    """Named by the pinned versions, so that checkouts which agree on them share one stack.

    By default it is the stack that `choose_stack` has chosen.
    """
    gpu = is_gpu_chosen() if gpu is None else gpu
    pins = read_lock("conda") + read_lock("pip") + read_lock("compiled")
    if gpu:
        pins += read_lock("cuda")
    return _stacks() / hashlib.sha256("\n".join(pins).encode()).hexdigest()[:12]


def is_in_private_stack(path: Path) -> bool:
    return _stacks() in Path(os.path.realpath(path)).parents


def is_gpu_chosen() -> bool:
    return (_stacks() / "gpu").is_file()


def choose_stack(gpu: bool) -> None:
    """Builds the stack for GPUs, or the one for CPUs, and only then has later jobs use it."""
    ensure_private_stack(gpu=gpu)
    if gpu and not is_gpu_chosen():
        write_text(_stacks() / "gpu", "`gradwire setup --cpu` removes this.\n")
    elif is_gpu_chosen() and not gpu:
        (_stacks() / "gpu").unlink()


def _stacks() -> Path:
    return Path(os.path.realpath(gradwire_home())) / "stacks"


def with_compilers(python: Path, command: Sequence[str]) -> List[str]:
    """Runs a command with the compilers of a private stack, since the host may have none."""
    prefix = f"CONDA_PREFIX={python.parents[1]}"
    return ["env", prefix, "bash", "-c", _ACTIVATED, "activated", *command]


def read_lock(name: str) -> List[str]:
    lines = (LOCKS / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def ensure_private_stack(verify: bool = False, gpu: Optional[bool] = None) -> Stack:
    """Returns the private stack, building what is missing.

    With `verify`, a finished stack is tried out, which takes seconds, and rebuilt if it fails.
    """
    gpu = is_gpu_chosen() if gpu is None else gpu
    folder = private_folder(gpu)
    stack = Stack(folder / "env" / "bin" / "python", is_private=True)
    installation = Installation(folder, _steps(folder, stack, gpu))
    if installation.is_complete() and not _is_sound(stack, verify):
        tell(f"gradwire: the stack in {folder} is damaged.")
        installation.forget()
    if not installation.is_complete():
        _check_host(folder)
        tensorflow = "TensorFlow 1.15 with CUDA 10.0" if gpu else "TensorFlow 1.15"
        installation.complete(
            f"Setting up Python 3.7, {tensorflow}, Open MPI and Horovod in {folder}. "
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
    if platform.machine() != "x86_64":
        raise SetupError(f"TensorFlow 1.15 needs x86-64, and this host is {platform.machine()}.")
    asking = [sys.executable, "-c", "import pip"]
    if subprocess.run(asking, env=_build_environment(), capture_output=True).returncode != 0:
        raise SetupError(
            f"The set-up needs pip, which {sys.executable} lacks: use a Python that has it, or "
            "install your system's python3-pip package."
        )
    if re.search(r"[\s:;,'\"$]", str(folder)):
        raise SetupError(
            f"The stack's compilers cannot work in {str(folder)!r}. Set GRADWIRE_HOME to a path "
            "without spaces, quotes or any of : ; , $"
        )


def _steps(folder: Path, stack: Stack, gpu: bool) -> List[InstallStage]:
    prefix, inside = folder / "env", _inside(stack)
    pins = [
        pin.replace("tensorflow==", "tensorflow-gpu==") if gpu else pin for pin in read_lock("pip")
    ]
    horovod, *others = read_lock("compiled")
    tools = conda_step("Python 3.7, Open MPI and a compiler", "conda", folder, 4 * _GIGABYTE)
    settings = ["sed", "-i", _USE_UCX, str(prefix / "etc" / "openmpi-mca-params.conf")]
    return [
        tools._replace(commands=[*tools.commands, settings]),
        *([_cuda_step(folder)] if gpu else []),
        InstallStage(
            "TensorFlow and the other Python packages",
            [[*_pip(stack), "--no-compile", *pins]],
            inside,
            needs_bytes=(4 if gpu else 2) * _GIGABYTE,
        ),
        InstallStage(
            "Compiling Horovod and mpi4py (the long step)",
            # Horovod's build takes longest, and the others get the time that it leaves.
            [
                compiling(stack, horovod),
                ["nice", "-n19", *compiling(stack, *others)],
                ["nice", "-n19", str(stack.python), "-c", _COMPILE_MODULES],
            ],
            inside,
            needs_bytes=_GIGABYTE,
            side_by_side=True,
        ),
        InstallStage(
            "Checking", [[str(stack.python), "-m", "pip", "check"], _trial(stack)], inside
        ),
    ]


def _cuda_step(folder: Path) -> InstallStage:
    step = conda_step("CUDA 10.0 and cuDNN 7", "cuda", folder, 4 * _GIGABYTE, "cuda")
    # Python's own folder of libraries is searched without LD_LIBRARY_PATH, under any starter.
    link = ["sh", "-c", 'ln -sf "$0"/cuda/lib/libcu*.so* "$0"/env/lib', str(folder)]
    return step._replace(commands=[*step.commands, link])


def compiling(stack: Stack, *pip_args: str) -> List[str]:
    """The command that builds a package against a private stack's Open MPI and TensorFlow."""
    settings = [
        *(f"HOROVOD_WITH_{part}=1" for part in ("TENSORFLOW", "MPI", "GLOO")),
        *(f"HOROVOD_WITHOUT_{part}=1" for part in ("PYTORCH", "MXNET")),
        f"CMAKE_TOOLCHAIN_FILE={LOCKS.with_name('horovod.cmake')}",
        # For mpi4py, which only hands buffers on and is slow to optimise. CMake ignores it.
        "CPPFLAGS=-O0",
    ]
    pip = [*_pip(stack), "--verbose", "--no-binary", ":all:", *pip_args]
    return with_compilers(stack.python, ["env", *settings, *pip])


def _pip(stack: Stack) -> List[str]:
    # A cached wheel may have been compiled against another MPI, and a package that a cut-off
    # attempt left half installed must be written again.
    options = ["--no-deps", "--no-cache-dir", "--ignore-installed", "--no-warn-script-location"]
    return [str(stack.python), "-m", "pip", "install", "--no-build-isolation", *options]


def _inside(stack: Stack) -> Dict[str, str]:
    host = _build_environment()
    return {
        **host,
        "PATH": os.pathsep.join([str(stack.python.parent), host.get("PATH", os.defpath)]),
        "CONDA_PREFIX": str(stack.python.parents[1]),
        "PYTHONNOUSERSITE": "1",
        "MAKEFLAGS": host.get("MAKEFLAGS", f"-j{min(cores_per_rank(ALONE), _MOST_COMPILERS)}"),
    }


def conda_step(
    title: str, lock: str, folder: Path, needs_bytes: int, into: str = "env"
) -> InstallStage:
    """Installs a lock file's packages in a prefix inside an installation's folder."""
    prefix, downloads = folder / into, folder / "tmp"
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
    return InstallStage(
        title, commands, _build_environment(), clears=[prefix], needs_bytes=needs_bytes
    )


def pip_environment(environ: Mapping[str, str], misleading: Pattern[str]) -> Dict[str, str]:
    """A copy without the `misleading` variables, in which pip asks nothing."""
    kept = {name: value for name, value in environ.items() if not misleading.fullmatch(name)}
    if "SSL_CERT_FILE" in kept:
        kept.setdefault("PIP_CERT", kept["SSL_CERT_FILE"])
    return dict(kept, PIP_USER="0", PIP_DISABLE_PIP_VERSION_CHECK="1", PIP_NO_INPUT="1")


def _build_environment() -> Dict[str, str]:
    environ = pip_environment(os.environ, _MISLEADING)
    # Set, not just removed, so that they overrule pip's configuration files too.
    return dict(environ, PIP_REQUIRE_VIRTUALENV="0", PIP_REQUIRE_HASHES="0", PIP_PROGRESS_BAR="off")
