"""Starts the ranks of a job and watches over them, using only the standard library.

    launcher -> mpirun (-> its daemon on another host) -> one keeper a rank -> the rank

Each keeper sends its rank's output, and how the rank ended, straight to the launcher. So the
launcher knows the first cause of a failure, and a keeper knows when the launcher has died.
"""

from gradwire.launcher.hosts import read_hosts
from gradwire.launcher.options import JobOptions
from gradwire.launcher.start import run_ranks

__all__ = ["JobOptions", "read_hosts", "run_ranks"]
