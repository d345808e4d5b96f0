"""How a job is run, beyond its command and its number of ranks."""

from typing import NamedTuple, Optional, Tuple

from gradwire.errors import UsageError
from gradwire.launcher.allocation import Allocation, find_allocation
from gradwire.launcher.hosts import Host

DEFAULT_RANKS = 2

# Slurm and Kubernetes send SIGKILL 30 seconds after SIGTERM.
STOP_SECONDS = 25.0

FREEZE_SECONDS = 60.0

HOST_SECONDS = 600.0

# A user's script may have good reason to sleep while the other ranks wait for it.
SCRIPT_IDLE_SECONDS = 600.0


class JobOptions(NamedTuple):
    """The launcher's flags. See docs/launcher.md.

    Attributes:
        hosts: from `read_hosts`. Without any, the ranks run on those of a scheduler's
            allocation, or else on this host.
        interface: the names or subnets, between commas, of the network between the hosts.
        max_restarts: how often the job is started again after a rank has died or frozen.
        stop_timeout: the seconds that ranks get to save after SIGTERM, and a script's after Ctrl-C.
        freeze_timeout: the seconds after which a frozen rank has failed. 0 is never, and None
            gives the defaults.
        requirements: a pip requirements file, whose packages the ranks get beside the stack's.
        link_mbits: a rate. The ranks then run on hosts that are network namespaces.
        link_delay_ms: a round trip, which asks for such hosts too.
        link_hosts: how many such hosts there are, if not one for each rank.
        separate_folder: with a delay, the folder of which each host has its own.
        min_hosts: if given, the job goes on without hosts that it loses, down to so many.
        host_timeout: the seconds for which it waits when there are fewer.
        host_file: where `hosts` are from. Such a job reads it again as it runs.
    """

    hosts: Tuple[Host, ...] = ()
    interface: Optional[str] = None
    max_restarts: int = 0
    stop_timeout: float = STOP_SECONDS
    freeze_timeout: Optional[float] = None
    requirements: Optional[str] = None
    link_mbits: Optional[float] = None
    link_delay_ms: Optional[float] = None
    link_hosts: Optional[int] = None
    separate_folder: Optional[str] = None
    min_hosts: Optional[int] = None
    host_timeout: float = HOST_SECONDS
    host_file: Optional[str] = None

    @property
    def emulating_flag(self) -> Optional[str]:
        """The flag that asks for emulated hosts, if any does."""
        if self.link_mbits:
            return "--link"
        return None if self.link_delay_ms is None else "--link-delay"

    @property
    def slots(self) -> int:
        return sum(host.slots for host in self.hosts)

    def count_ranks(self, ranks: Optional[int]) -> int:
        """The size of a job that the launcher starts, given --np or None."""
        if ranks and self.hosts and ranks > self.slots:
            raise UsageError(
                f"--np {ranks} is more than the {self.slots} slot(s) of --hosts. Give the hosts "
                f"more, as in {self.hosts[0].login}:{self.hosts[0].slots + ranks - self.slots}."
            )
        allocation = self.allocation()
        tasks = allocation and sum(host.slots for host in allocation.hosts)
        return ranks or self.slots or tasks or DEFAULT_RANKS

    def allocation(self) -> Optional[Allocation]:
        """The scheduler's hosts, unless flags have chosen others."""
        return None if self.hosts or self.emulating_flag else find_allocation()

    def freeze_limits(self, is_our_program: bool) -> Tuple[float, float]:
        """The seconds for a rank that cannot run, and for one that is idle while others wait."""
        if self.freeze_timeout is not None:
            return self.freeze_timeout, self.freeze_timeout
        return FREEZE_SECONDS, FREEZE_SECONDS if is_our_program else SCRIPT_IDLE_SECONDS
