"""Starts a job on this host, or joins the one that this process is already in."""

import os
import shutil
import subprocess
import sys
from typing import Dict, Optional, Sequence

from gradwire.errors import SetupError, UsageError
from gradwire.launcher.mpirun import Launch
from gradwire.launcher.options import JobOptions
from gradwire.launcher.relaunch import run_to_the_end
from gradwire.runtime.placement import find_placement
from gradwire.runtime.tuning import apply_defaults, loopback_only
from gradwire.stack import Stack, ensure_stack
from gradwire.stack.choice import is_our_program

DEFAULT_RANKS = 2

# Without the working folder on its path, where a user's file could shadow a standard module.
_KEEPER = "import sys; del sys.path[0]; from gradwire.launcher.keeper import main; main()"

# Given as variables, not as flags of mpirun, so that the user's own can win.
_MPIRUN_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    # Bound to one core, a rank would have all of its threads on it.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    # Stay on this host: look neither for ssh nor for a scheduler's list of nodes.
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_ras": "^slurm,tm,lsf,gridengine",
    # The keepers join output into lines, and a rank that is killed has none left in a buffer.
    "PYTHONUNBUFFERED": "1",
}


def run_ranks(
    python_args: Sequence[str], ranks: Optional[int] = None, options: Optional[JobOptions] = None
) -> int:
    """Runs `script.py ...`, `-m module ...` or `-c code ...` on every rank of a job.

    Sets up the stack and the ops if need be. Under mpirun, horovodrun or srun, this process
    becomes one rank of that job. Otherwise it starts `ranks` ranks, two by default.

    Returns:
        0 if all ranks ended normally, or else the exit code of the first to fail.
    """
    options = options or JobOptions()
    if ranks is not None and ranks < 1:
        raise UsageError(f"--np must be at least 1, not {ranks}.")
    placement = find_placement()
    if placement and ranks not in (None, placement.size):
        raise UsageError(
            f"--np {ranks} contradicts the job that this process is in, which has "
            f"{placement.size} rank(s). Leave --np out."
        )
    if placement and options.max_restarts:
        raise UsageError(
            "--max-restarts needs gradwire to start the ranks, but mpirun, horovodrun or srun has "
            "started them. Run gradwire by itself, or leave --max-restarts out."
        )
    stack = ensure_stack(library_only=not is_our_program(python_args))
    if placement:
        return stack.run(python_args)
    ranks = ranks or DEFAULT_RANKS
    keeper = [str(stack.python), "-c", _KEEPER]
    launch = Launch(
        [_open_mpirun(stack)], keeper, stack.command(python_args), _job_environment(stack)
    )
    return run_to_the_end(launch, ranks, options)


def _job_environment(stack: Stack) -> Dict[str, str]:
    environ = stack.environment()
    defaults = {**_MPIRUN_DEFAULTS, **loopback_only("oob", environ)}
    if sys.stdout.isatty():
        defaults["GRADWIRE_TERMINAL_COLUMNS"] = str(shutil.get_terminal_size().columns or 80)
    apply_defaults(environ, defaults)
    return environ


def _open_mpirun(stack: Stack) -> str:
    mpirun = stack.mpirun()
    if mpirun is None:
        raise SetupError(f"There is no mpirun beside {stack.python} or on PATH.")
    if not stack.is_private and not os.path.realpath(mpirun).endswith("orterun"):
        version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
        if "Open MPI" not in version and "OpenRTE" not in version:
            raise SetupError(
                f"{mpirun} is not Open MPI's, the only one that gradwire starts by itself. "
                "Start the ranks with it, and gradwire joins them: `mpirun -np 2 gradwire ...`."
            )
    return mpirun
