"""Where this process stands in its job, read from the environment before MPI starts."""

import os
from typing import Mapping, NamedTuple, Optional

from gradwire.runtime import slurm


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
    tasks = slurm.tasks_in_step(environ)
    if tasks == 1:
        return None
    counts = slurm.counts_per_node(environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = int(environ.get("SLURM_NODEID", "0"))
    return Placement(
        rank=int(environ["SLURM_PROCID"]),
        size=tasks,
        local_rank=int(environ.get("SLURM_LOCALID", "0")),
        local_size=counts[node] if node < len(counts) else 1,
    )
