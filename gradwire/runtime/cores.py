"""How many cores a rank may count on."""

import math
import os
from pathlib import Path
from typing import Iterator, Optional

from gradwire.runtime.placement import ALONE, Placement, find_placement
from gradwire.text import text_if_any


def threads_per_rank() -> int:
    """This rank's intra-op thread count: TF_NUM_INTRAOP_THREADS, or else its share of the cores."""
    chosen = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    if chosen.isdigit() and int(chosen) > 0:
        return int(chosen)
    return cores_per_rank(find_placement() or ALONE)


def cores_per_rank(placement: Placement) -> int:
    """This rank's share of the cores that its affinity mask and its cgroup allow."""
    mask = len(os.sched_getaffinity(0))
    # A starter that binds ranks has already divided the machine, so the mask is not shared.
    shared = (os.cpu_count() or mask) if _bound_by_starter() else mask
    shared = min(shared, cgroup_cores() or shared)
    return max(1, min(mask, shared // placement.local_size))


def _bound_by_starter() -> bool:
    if os.environ.get("OMPI_MCA_hwloc_base_binding_policy") == "none":
        return False
    by_slurm = os.environ.get("SLURM_CPU_BIND_TYPE", "none") != "none"
    return by_slurm or "OMPI_MCA_orte_bound_at_launch" in os.environ


def cgroup_cores(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Optional[int]:
    """The tightest CPU quota on this process, rounded up to whole cores, or None."""
    quotas = (_quota(folder) for folder in _cpu_cgroups(membership, mount))
    return min((math.ceil(quota) for quota in quotas if quota), default=None)


def _cpu_cgroups(membership: Path, mount: Path) -> Iterator[Path]:
    for line in text_if_any(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            # A parent's quota binds too, and a container sees its own group as the root.
            for level in (group, *group.parents):
                yield mount / controllers / level


def _quota(folder: Path) -> Optional[float]:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        words = " ".join(text_if_any(folder / name) for name in names).split()
        if len(words) == 2:
            quota, period = words
            return int(quota) / int(period) if quota.isdigit() else None
    return None
