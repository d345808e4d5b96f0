"""Which TensorFlow and Horovod are supported, checked from their files without importing them."""

import importlib.util
import mmap
import re
import sys
from pathlib import Path
from typing import Optional, Tuple

from gradwire.errors import SetupError
from gradwire.text import text_if_any

TENSORFLOW_SERIES = (1, 15)
OLDEST_HOROVOD = (0, 27, 0)

_USE_PRIVATE_STACK = (
    "Run your script with `gradwire launch --np 2 script.py` (in a checkout, `python run.py "
    "launch ...`), which sets up a private stack and leaves this Python as it is."
)
_REINSTALL_HOROVOD = (
    "gradwire needs no patch and no fork. Install the stock release:\n"
    "  HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_MPI=1 pip install --force-reinstall --no-deps "
    "--no-cache-dir --no-build-isolation horovod==0.28.1\n"
    "For GPUs, put HOROVOD_GPU_OPERATIONS=NCCL in front too. "
    "Or run your script with `gradwire launch`, which sets up a private stack."
)

# A file of Horovod, what only a changed copy has in it, and whose change that is.
_PATCHES = (
    ("tensorflow/__init__.py", r"\bgrace\s*=", "carries GRACE's patch"),
    ("_keras/__init__.py", r"\bgrace\b", "carries GRACE's patch"),
    ("common/basics.py", r"def global_rank\(|def init\([^)]*\bgroups?\b", "is the groups fork"),
    ("tensorflow/mpi_ops.py", r"\bglobal_rank\b", "is the groups fork"),
)


def check_stack() -> None:
    """Raises SetupError, with the remedy, unless TensorFlow and Horovod are supported."""
    _check_tensorflow()
    _check_horovod()


def horovod_has_mpi() -> bool:
    """Whether Horovod's library is linked to MPI. If not, mpirun's ranks would each train alone."""
    folder = package_folder("horovod")
    library = next(folder.glob("tensorflow/mpi_lib*.so"), None) if folder else None
    if library is None:
        return False
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data.find(b"MPI_Init_thread") >= 0


def package_folder(name: str) -> Optional[Path]:
    """Where a top-level package is installed. A folder that merely has its name is not it."""
    # TensorFlow 1.15 replaces its own module with wrappers that have no usable spec.
    origin = getattr(sys.modules.get(name), "__file__", None)
    if origin is None:
        spec = importlib.util.find_spec(name)
        origin = spec.origin if spec and spec.has_location else None
    return Path(origin).parent if origin else None


def tensorflow_file(name: str) -> str:
    """The text of one of TensorFlow's files, which 1.15 keeps under `tensorflow_core`."""
    folder = package_folder("tensorflow")
    if folder is None:
        return ""
    return text_if_any(folder / name) or text_if_any(folder.with_name("tensorflow_core") / name)


def _tensorflow_version(folder: Path) -> str:
    header = tensorflow_file("include/tensorflow/core/public/version.h")
    parts = re.findall(r"#define TF_(?:MAJOR|MINOR|PATCH)_VERSION (\d+)", header)
    if parts:
        return ".".join(parts)
    for metadata in folder.parent.glob("*tensorflow*-info"):
        match = re.match(r"(?:\w+_)?tensorflow(?:_[cg]pu)?-(\d+\.\d+\.\d+)", metadata.name)
        if match:
            return match.group(1)
    return "of an unknown version"


def _check_tensorflow() -> None:
    folder = package_folder("tensorflow")
    if folder is None:
        raise SetupError(f"{sys.executable} has no TensorFlow 1.15. {_USE_PRIVATE_STACK}")
    version = _tensorflow_version(folder)
    if _numbers(version)[:2] != TENSORFLOW_SERIES:
        raise SetupError(
            f"gradwire needs TensorFlow 1.15, but {folder} is TensorFlow {version}. "
            + _USE_PRIVATE_STACK
        )


def _check_horovod() -> None:
    folder = package_folder("horovod")
    if folder is None:
        raise SetupError(f"{sys.executable} has no Horovod. {_REINSTALL_HOROVOD}")
    match = re.search(r"__version__ = ['\"]([^'\"]+)", text_if_any(folder / "__init__.py"))
    name = f"Horovod {match.group(1)}" if match else "Horovod"
    faults = [
        fault for file, mark, fault in _PATCHES if re.search(mark, text_if_any(folder / file))
    ]
    if not match or _numbers(match.group(1)) < OLDEST_HOROVOD:
        faults.append("is older than " + ".".join(map(str, OLDEST_HOROVOD)))
    elif not any(path.stat().st_size for path in folder.glob("tensorflow/mpi_lib*.so")):
        faults.append("was built without TensorFlow")
    if faults:
        what = " and ".join(dict.fromkeys(faults))
        raise SetupError(f"{name} in {folder} {what}. {_REINSTALL_HOROVOD}")


def _numbers(version: str) -> Tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])
