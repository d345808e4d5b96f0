"""Chooses between the user's own stack and the private one, and makes it ready to run."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Optional, Sequence

from gradwire.errors import SetupError, tell
from gradwire.runtime.placement import find_placement
from gradwire.runtime.processes import signal_on_parent_death
from gradwire.runtime.requirements import check_stack, horovod_has_mpi, package_folder
from gradwire.stack.interpreter import Stack
from gradwire.stack.onednn import ensure_onednn
from gradwire.stack.packages import Requirements
from gradwire.stack.private import ensure_private_stack

# Import name and pip name of what is needed beyond TensorFlow and Horovod.
_FOR_LIBRARY = {"mpi4py": "mpi4py"}
_FOR_COMMANDS = {
    "tf_slim": "tf-slim",
    "PIL": "Pillow",
    "skimage": "scikit-image",
    "tqdm": "tqdm",
}
_FOR_TESTS = {
    "pytest": "pytest",
    "hypothesis": "hypothesis",
    "sklearn": "scikit-learn",
    "pandas": "pandas",
}


class OpsNotBuiltError(SetupError):
    """The build of the ops failed, and has already told the user why."""


def run_in_stack(python_args: Sequence[str], dev: bool = False) -> int:
    """Runs one process in the stack, tuned like a rank, and returns its exit code.

    `python_args` is `script.py ...`, `-m module ...` or `-c code ...`. With `dev`, the stack must
    also have what the tests need.
    """
    library_only = not is_our_program(python_args)
    return ensure_stack(library_only, dev).run(python_args)


def is_our_program(python_args: Sequence[str]) -> bool:
    """Whether this is one of gradwire's commands, which need more packages than the library."""
    return python_args[0] == "-m" and python_args[1].startswith("gradwire.")


def ensure_stack(
    library_only: bool = False,
    dev: bool = False,
    verify: bool = False,
    requirements: Optional[str] = None,
) -> Stack:
    """The running Python if it has a supported stack, or else the private one, with ops built.

    Args:
        library_only: the user's stack need not have the packages that only our commands use.
        dev: it must also have what the tests need.
        verify: try the private stack out, and rebuild it if it is damaged.
        requirements: a pip requirements file, whose packages it must have too.
    """
    # A bad file is refused before any set-up.
    wanted = None if requirements is None else Requirements(requirements)
    fault = own_stack_fault(library_only, dev)
    if fault is None:
        stack = own_stack()
    else:
        if package_folder("horovod") is not None:
            # This user has a stack and may think that it is in use.
            tell(f"gradwire: using the private stack, because {fault}")
        stack = ensure_private_stack(verify)
        ensure_onednn(tries_again=verify)
    stack = stack._replace(loopback_library=_ensure_ops(stack))
    return stack._replace(packages=wanted.install(stack)) if wanted else stack


def own_stack() -> Stack:
    return Stack(Path(sys.executable), is_private=False)


def own_stack_fault(library_only: bool = False, dev: bool = False) -> Optional[str]:
    """Why the running Python will not do, or None if it will."""
    try:
        check_stack()
    except SetupError as error:
        return str(error)
    needs = dict(_FOR_LIBRARY)
    if dev or not library_only:
        needs.update(_FOR_COMMANDS)
    if dev:
        needs.update(_FOR_TESTS)
    missing = " ".join(name for module, name in needs.items() if package_folder(module) is None)
    if missing:
        return f"{sys.executable} lacks packages. To use it, run `pip install {missing}`."
    if find_placement() is not None:
        return None
    if not horovod_has_mpi():
        return "this Python's Horovod was built without MPI. Reinstall it with HOROVOD_WITH_MPI=1."
    if own_stack().mpirun() is None:
        return f"there is no mpirun beside {sys.executable} or on PATH."
    return None


def _ensure_ops(stack: Stack) -> str:
    """Returns the file of the loopback library, which is the last that the build names."""
    result = subprocess.run(
        stack.command(["-m", "gradwire.cc_ops.build"]),
        env=stack.environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        preexec_fn=signal_on_parent_death(signal.SIGKILL),
    )
    if result.returncode != 0:
        raise OpsNotBuiltError("the compiled ops could not be built")
    return os.fsdecode(result.stdout).splitlines()[-1]
