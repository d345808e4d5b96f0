"""Where this process stands in its job, read from the environment before MPI starts."""

import os
import re
from typing import Mapping, NamedTuple, Optional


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


def find_placement(environ: Mapping[str, str] = os.environ) -> Optional[Placement]:
    """The place given by mpirun, horovodrun or srun, or None outside a job."""
    for names in _VARIABLES:
        if all(name in environ for name in names):
            return Placement(*(int(environ[name]) for name in names))
    # A batch script or an interactive shell is a Slurm task too, but it is not a rank.
    if int(environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and "SLURM_PROCID" in environ:
        return Placement(
            rank=int(environ["SLURM_PROCID"]),
            size=int(environ["SLURM_STEP_NUM_TASKS"]),
            local_rank=int(environ.get("SLURM_LOCALID", "0")),
            local_size=_slurm_local_size(environ),
        )
    return None


def _slurm_local_size(environ: Mapping[str, str]) -> int:
    """Reads this node's entry in a list such as "2(x3),1": three nodes of two, one of one."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in entries for _ in range(int(nodes or 1))]
    node = int(environ.get("SLURM_NODEID", "0"))
    return tasks[node] if node < len(tasks) else 1
