"""A job whose last rank meets a fault while the others wait in a collective.

    faulty_job.py (horovod | mpi4py) FAULT FOLDER

Each rank lists in FOLDER the processes that must be gone when the job has ended, and the
file `fault` there dates the fault.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from gradwire.errors import DataError

engine, fault, folder = sys.argv[1:]
rank, size = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
is_faulty = rank == size - 1


def start_engine():
    if engine == "mpi4py":
        from mpi4py import MPI

        return MPI.COMM_WORLD.Barrier
    import horovod.tensorflow as hvd
    import tensorflow as tf

    hvd.init()
    # TensorFlow would fold the allreduce of a constant, and run it only once.
    total, session = hvd.allreduce(tf.random.uniform([8])), tf.Session()
    return lambda: session.run(total)


def raise_error():
    raise ValueError("the first cause")


def beside_live_thread(action):
    threading.Thread(target=time.sleep, args=(600,)).start()
    action()


FAULTS = {
    "raise": raise_error,
    "raise_beside_thread": lambda: beside_live_thread(raise_error),
    "exit_3": lambda: beside_live_thread(lambda: sys.exit(3)),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "kill_agent": lambda: os.kill(os.getppid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(1),
    "leave": sys.exit,
    "vanish": lambda: os._exit(0),
    "none": lambda: None,
}

processes = [psutil.Process(), *psutil.Process().parents()[:2]]
if fault != "kill_agent":
    processes.append(subprocess.Popen(["sleep", "600"], start_new_session=True))
Path(folder, f"{rank}.pids").write_text(" ".join(str(process.pid) for process in processes))

if fault == "leave_before_init" and is_faulty:
    Path(folder, "fault").touch()
    sys.exit()
collective = start_engine()
collective()
if fault == "data_error":
    raise DataError("masks/7.png: the file is cut short")
if fault == "none":
    signal.signal(signal.SIGTERM, signal.SIG_IGN if is_faulty else signal.SIG_DFL)
    collective()
    print("running")
if is_faulty:
    Path(folder, "fault").touch()
    FAULTS[fault]()
deadline = time.monotonic() + 120
while time.monotonic() < deadline:
    collective()
    time.sleep(0.01)
