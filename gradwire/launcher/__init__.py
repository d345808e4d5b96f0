"""Starts the ranks of a job and watches over them, using only the standard library.

    launcher -> mpirun (-> its daemon on another host) -> one agent a rank -> the rank

Each agent sends its rank's output, and how the rank ended, straight to the launcher. So the
launcher knows the first cause of a failure, and an agent knows when the launcher has died.
"""

from gradwire.launcher.hosts import read_hosts
from gradwire.launcher.options import JobOptions
from gradwire.launcher.start import run_ranks

__all__ = ["JobOptions", "read_hosts", "run_ranks"]
