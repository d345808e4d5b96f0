"""What Slurm's variables say about this process, and whether srun's tasks can form one MPI job."""

import contextlib
import os
import re
import shutil
import subprocess
from typing import Iterator, List, Mapping, Optional

from gradwire.errors import UsageError

# Slurm gives the batch script and the interactive shell step numbers from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def is_step(environ: Mapping[str, str]) -> bool:
    """Whether srun has started this process or a parent of it, salloc's own shell aside."""
    step = environ.get("SLURM_STEP_ID", environ.get("SLURM_STEPID", ""))
    return step.isdigit() and int(step) < _FIRST_SPECIAL_STEP


def tasks_in_step(environ: Mapping[str, str]) -> int:
    """A batch script or an interactive shell is a task too, but alone."""
    if "SLURM_PROCID" not in environ:
        return 1
    is_first = environ["SLURM_PROCID"] == "0"
    if is_first and "SLURM_PTY_PORT" in environ:
        return 1
    if "SLURM_STEP_NUM_TASKS" in environ:
        return int(environ["SLURM_STEP_NUM_TASKS"])
    return int(environ.get("SLURM_NTASKS", "1")) if is_step(environ) or not is_first else 1


def counts_per_node(text: str) -> List[int]:
    """Reads a list such as "2(x3),1": three nodes of two, and one of one."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, nodes in entries for _ in range(int(nodes or 1))]


def check_tasks_can_join(environ: Mapping[str, str], command: str) -> None:
    """Refuses tasks of srun in which Open MPI would abort. `command` is the one that works."""
    tasks = _own_tasks(environ)
    if tasks == 1 or "PMIX_NAMESPACE" in environ:
        return
    ompi_info = shutil.which("ompi_info", path=environ.get("PATH"))
    if ompi_info is None:
        return  # Another MPI, for which `check_size` is in time.
    asking = [ompi_info, "--parsable"]
    components = subprocess.run(asking, env=dict(environ), capture_output=True).stdout
    if not re.search(rb"^mca:pmix:(s1|s2|cray):", components, re.MULTILINE):
        raise UsageError(
            f"srun started {tasks} tasks, which this Open MPI can join only under "
            f"`srun --mpi=pmix`. Leave srun out: inside sbatch or salloc, `{command}` uses all "
            "nodes and tasks by itself."
        )


@contextlib.contextmanager
def hiding_a_lone_step() -> Iterator[None]:
    """For while MPI starts: on seeing a step, Open MPI asks srun about its tasks, and aborts."""
    is_alone = tasks_in_step(os.environ) == 1 and "PMIX_NAMESPACE" not in os.environ
    step = os.environ.pop("SLURM_STEP_ID", None) if is_alone else None
    try:
        yield
    finally:
        if step is not None:
            os.environ["SLURM_STEP_ID"] = step


def check_size(mpi_size: int, environ: Mapping[str, str] = os.environ) -> None:
    """Refuses tasks of srun that have not found each other, and would each train alone."""
    tasks = _own_tasks(environ)
    if tasks > 1 and mpi_size not in (tasks, _hydra_size(environ)):
        raise UsageError(
            f"srun started {tasks} tasks (SLURM_NTASKS), but MPI sees {mpi_size} rank(s). Use "
            "`srun --mpi=pmix` with an MPI that supports it, or leave srun out and start gradwire "
            "or mpirun once, from the batch script."
        )


def _own_tasks(environ: Mapping[str, str]) -> int:
    # mpirun and horovodrun may start any number of ranks within an allocation.
    is_theirs = "OMPI_COMM_WORLD_SIZE" in environ or "HOROVOD_SIZE" in environ
    return 1 if is_theirs else tasks_in_step(environ)


def _hydra_size(environ: Mapping[str, str]) -> Optional[int]:
    """The size given by MPICH's mpirun, which starts its own helpers with srun."""
    return int(environ["PMI_SIZE"]) if {"PMI_SIZE", "MPI_LOCALNRANKS"} <= set(environ) else None
