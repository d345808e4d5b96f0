"""This rank's place in the job. KungFu's scripts call no `init`, so these do."""

import gradwire.tensorflow as hvd
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value


def start() -> None:
    if not hvd.is_initialized():
        hvd.init()


def current_rank() -> int:
    start()
    return int(hvd.rank())


def current_cluster_size() -> int:
    """The number of compute ranks."""
    start()
    return hvd.size()


def current_local_rank() -> int:
    start()
    return int(hvd.local_rank())


def current_local_size() -> int:
    """The number of compute ranks on this host."""
    start()
    return hvd.local_size()


def run_barrier() -> None:
    """Returns once every compute rank has called it."""
    start()
    allgather_value(Group.of_compute_ranks(), None)
