"""Where this process stands in its job, read from the environment before MPI starts."""

import os
import re
from typing import Mapping, NamedTuple, Optional

from gradwire.errors import UsageError


class Placement(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


ALONE = Placement(rank=0, size=1, local_rank=0, local_size=1)

# Each starter's names for the fields of Placement. Slurm comes last: the others run inside it.
_VARIABLES = (
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)

# Slurm gives the batch script and the interactive shell step numbers from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def find_placement(environ: Mapping[str, str] = os.environ) -> Optional[Placement]:
    """The place given by mpirun, horovodrun or srun, or None outside a job."""
    for names in _VARIABLES:
        if all(name in environ for name in names):
            return Placement(*(int(environ[name]) for name in names))
    tasks = _srun_tasks(environ)
    if tasks > 1:
        return Placement(
            rank=int(environ["SLURM_PROCID"]),
            size=tasks,
            local_rank=int(environ.get("SLURM_LOCALID", "0")),
            local_size=_slurm_local_size(environ),
        )
    return None


def check_slurm_size(mpi_size: int, environ: Mapping[str, str] = os.environ) -> None:
    """Refuses tasks of srun that have not found each other, and would each train alone."""
    # mpirun and horovodrun may start any number of ranks within an allocation.
    if "OMPI_COMM_WORLD_SIZE" in environ or "HOROVOD_SIZE" in environ:
        return
    tasks = _srun_tasks(environ)
    if tasks > 1 and mpi_size not in (tasks, _hydra_size(environ)):
        raise UsageError(
            f"srun started {tasks} tasks (SLURM_NTASKS), but MPI sees {mpi_size} rank(s). Use "
            "`srun --mpi=pmix` with an MPI that supports it, or leave srun out and start gradwire "
            "or mpirun once, from the batch script."
        )


def _hydra_size(environ: Mapping[str, str]) -> Optional[int]:
    """The size given by MPICH's mpirun, which starts its own helpers with srun."""
    return int(environ["PMI_SIZE"]) if {"PMI_SIZE", "MPI_LOCALNRANKS"} <= set(environ) else None


def _srun_tasks(environ: Mapping[str, str]) -> int:
    """The tasks in this step. A batch script or an interactive shell is a task too, but alone."""
    if "SLURM_PROCID" not in environ:
        return 1
    if "SLURM_STEP_NUM_TASKS" in environ:
        return int(environ["SLURM_STEP_NUM_TASKS"])
    step = environ.get("SLURM_STEP_ID", environ.get("SLURM_STEPID", ""))
    is_step = step.isdigit() and int(step) < _FIRST_SPECIAL_STEP
    return int(environ.get("SLURM_NTASKS", "1")) if is_step or environ["SLURM_PROCID"] != "0" else 1


def _slurm_local_size(environ: Mapping[str, str]) -> int:
    """Reads this node's entry in a list such as "2(x3),1": three nodes of two, one of one."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in entries for _ in range(int(nodes or 1))]
    node = int(environ.get("SLURM_NODEID", "0"))
    return tasks[node] if node < len(tasks) else 1
