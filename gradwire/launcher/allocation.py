"""The hosts that a scheduler has given to this job: Slurm, PBS, LSF or Kubeflow's MPI operator."""

import os
from collections import Counter
from typing import Mapping, NamedTuple, Optional, Tuple

from gradwire.errors import UsageError
from gradwire.launcher.hosts import Host, expand_ranges, read_host_file
from gradwire.launcher.network import is_this_host
from gradwire.runtime import slurm

# Each scheduler's variable for its host file, and its way into a node (see boot/node_shell.py).
_HOST_FILES = (
    ("PBS_NODEFILE", "pbs_tmrsh"),
    ("LSB_DJOB_HOSTFILE", "blaunch"),
    ("OMPI_MCA_orte_default_hostfile", None),
)
_TASK_COUNTS = ("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU")


class Allocation(NamedTuple):
    source: str
    hosts: Tuple[Host, ...]
    starter: Optional[str] = None
    """The scheduler's program that runs a command on one of the hosts, in place of ssh."""

    def hosts_for(self, ranks: int) -> Tuple[Host, ...]:
        """Deals the ranks out to the hosts in turn: into their slots, and then beyond."""
        turns = sorted(
            (turn >= host.slots, turn - host.slots if turn >= host.slots else turn, at)
            for at, host in enumerate(self.hosts)
            for turn in range(host.slots + ranks // len(self.hosts) + 1)
        )
        dealt = Counter(at for _, _, at in turns[:ranks])
        # A host without a rank stays, for a job that grows.
        return tuple(Host(host.name, max(1, dealt[at])) for at, host in enumerate(self.hosts))


def find_allocation(environ: Mapping[str, str] = os.environ) -> Optional[Allocation]:
    """None outside one, and for a single task on one node, which says nothing about ranks."""
    found = _of_slurm(environ) if "SLURM_JOB_ID" in environ else _of_host_file(environ)
    if found is None or sum(host.slots for host in found.hosts) > 1:
        return found
    # Kubeflow's launcher is not one of its workers, and has no room for ranks.
    return None if found.starter or is_this_host(found.hosts[0].address) else found


def _of_slurm(environ: Mapping[str, str]) -> Optional[Allocation]:
    if slurm.is_step(environ):
        # A task of srun has only its own step, which `srun --pty bash` is the shell of.
        nodes, tasks = "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE"
    else:
        nodes, tasks = "SLURM_JOB_NODELIST", "SLURM_TASKS_PER_NODE"
    if nodes not in environ:
        return None
    names = expand_ranges(nodes, environ[nodes])
    counts = slurm.counts_per_node(environ.get(tasks, ""))
    # Where no tasks were asked for, Slurm lists the cores there, and srun starts one task a node.
    if not any(name in environ for name in _TASK_COUNTS) or not counts:
        counts = [1] * len(names)
    if len(counts) != len(names):
        raise UsageError(
            f"{nodes} names {len(names)} node(s), but {tasks} is for {len(counts)}. Give --hosts."
        )
    hosts = tuple(map(Host, names, counts))
    return Allocation(f"Slurm job {environ['SLURM_JOB_ID']}", hosts, "srun")


def _of_host_file(environ: Mapping[str, str]) -> Optional[Allocation]:
    for variable, starter in _HOST_FILES:
        if environ.get(variable, "none") in ("", "none"):
            continue
        try:
            hosts = read_host_file(environ[variable], may_be_empty=starter is None)
        except UsageError as error:
            raise UsageError(f"${variable}: {error}") from None
        if hosts:
            return Allocation(f"${variable}", hosts, starter)
    return None
