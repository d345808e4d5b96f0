"""A job that follows a plan: one word for each time that it is started.

    leaving_job.py FOLDER WORD ...

Rank 0 prints "start <size> <checkpoint>" once all ranks are ready. The last rank meets the faults.
"""

import ctypes
import errno
import os
import signal
import sys
import time
from pathlib import Path

from gradwire.errors import DataError, TrainingError
from gradwire.runtime import leaving

folder, plan = Path(sys.argv[1]), sys.argv[2:]
rank, size = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
is_last = rank == size - 1
start = len(list(folder.glob("*.start")))
word, _, argument = plan[start].partition("=")

ERRORS = {
    "raise": ValueError("by chance"),
    "diverge": TrainingError("the loss is NaN"),
    "bad_data": DataError("the file is cut short"),
    "full_disk": OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
}

if word == "die_early" and is_last:
    (folder / f"{start}.start").touch()
    os.kill(os.getpid(), signal.SIGKILL)
if word == "die_early":
    time.sleep(120)

from mpi4py import MPI  # noqa: E402

world = MPI.COMM_WORLD


def announce():
    world.Barrier()
    if rank == 0:
        (folder / f"{start}.start").touch()
        print("start", size, os.environ.get(leaving.INIT_CHECKPOINT))
    world.Barrier()


def wait_for_sigterm():
    while not world.allreduce(leaving.is_asked_to_stop(), MPI.LOR):
        time.sleep(0.02)


with leaving.noting_sigterm():
    announce()
    if word == "resize":
        leaving.ask_for_size(int(argument), f"after-{start}")
    elif word == "disagree":
        leaving.ask_for_size(rank + 1, "")
    elif word == "save":
        wait_for_sigterm()
        time.sleep(float(argument))
        world.Barrier()
        leaving.exit_after_stop(7 if rank == 0 else None, speaks=rank == 0)
    elif word == "fail_to_save":
        wait_for_sigterm()
        if is_last:
            raise ERRORS["raise"]
        time.sleep(120)
    elif word != "end":
        if is_last and word == "stuck":
            # The parent of a vfork waits in the kernel as it would for a dead file server.
            clone, like_vfork = 56, 0x4000 | signal.SIGCHLD
            ctypes.PyDLL(None).syscall(clone, like_vfork, 0, 0, 0, 0)
        if is_last and word in ERRORS:
            raise ERRORS[word]
        if is_last and word.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, word))
        time.sleep(120)
