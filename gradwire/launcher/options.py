"""How a job is run, beyond its command and its number of ranks."""

from typing import NamedTuple

# Slurm and Kubernetes send SIGKILL 30 seconds after SIGTERM.
STOP_SECONDS = 25.0


class JobOptions(NamedTuple):
    """The launcher's flags. See docs/launcher.md.

    Attributes:
        max_restarts: how often the job is started again after a rank has died or frozen.
        stop_timeout: the seconds that ranks get to save a checkpoint after SIGTERM.
    """

    max_restarts: int = 0
    stop_timeout: float = STOP_SECONDS
