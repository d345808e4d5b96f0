"""The hosts that a scheduler has given to this job: Slurm, PBS, LSF or Kubeflow's MPI operator."""

import os
from typing import List, Mapping, NamedTuple, Optional, Tuple

from gradwire.errors import UsageError
from gradwire.launcher.hosts import Host, expand_ranges, read_host_file
from gradwire.runtime import open_mpi, slurm
from gradwire.runtime.environment import without_defaults

# Each scheduler's variable for its host file, and its way into a node (see boot/node_shell.py).
_HOST_FILES = (("PBS", "PBS_NODEFILE", "pbs_tmrsh"), ("LSF", "LSB_DJOB_HOSTFILE", "blaunch"))


class Allocation(NamedTuple):
    source: str
    hosts: Tuple[Host, ...]
    starter: Optional[str] = None
    """The scheduler's program that runs a command on one of the hosts, in place of ssh."""

    def hosts_for(self, ranks: int) -> Tuple[Host, ...]:
        """Deals the ranks out to the hosts in turn: into their slots, and then beyond."""
        turns = sorted(
            (turn >= host.slots, turn - host.slots * (turn >= host.slots), at)
            for at, host in enumerate(self.hosts)
            for turn in range(host.slots + ranks // len(self.hosts) + 1)
        )
        dealt: List[int] = [0] * len(self.hosts)
        for _, _, at in turns[:ranks]:
            dealt[at] += 1
        # A host without a rank stays, for a job that grows.
        return tuple(Host(host.name, max(1, count)) for host, count in zip(self.hosts, dealt))


def find_allocation(environ: Mapping[str, str] = os.environ) -> Optional[Allocation]:
    """None outside one, and for a single task on one node, which says nothing about ranks."""
    found = _of_slurm(environ) if "SLURM_JOB_ID" in environ else _of_host_file(environ)
    if found is None or (found.starter and sum(host.slots for host in found.hosts) < 2):
        return None
    return found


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
    if not any(name.startswith("SLURM_NTASKS") for name in environ) or not counts:
        counts = [1] * len(names)
    if len(counts) != len(names):
        raise UsageError(
            f"{nodes} names {len(names)} node(s), but {tasks} is for {len(counts)}. Give --hosts."
        )
    hosts = tuple(map(Host, names, counts))
    return Allocation(f"Slurm job {environ['SLURM_JOB_ID']}", hosts, "srun")


def _of_host_file(environ: Mapping[str, str]) -> Optional[Allocation]:
    for scheduler, variable, starter in _HOST_FILES:
        if environ.get(variable):
            return Allocation(f"the {scheduler} job", read_host_file(environ[variable]), starter)
    path = open_mpi.settings(without_defaults(environ)).get("orte_default_hostfile", "none")
    hosts = () if path in ("", "none") else read_host_file(path, may_be_empty=True)
    return Allocation(path, hosts) if hosts else None
