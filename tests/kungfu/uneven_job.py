"""Pair averaging on three ranks, in a script that calls no `init`.

Rank 1 leaves at once. Rank 2 sits in a call that holds Python's lock, so that not even its serving
thread runs, until rank 0 has taken all its steps.
"""

import ctypes
import os
import resource
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import kungfu

MEGABYTES, STEPS = 1, 200

rank, gate = kungfu.current_rank(), Path(sys.argv[1]) / "gate"
if rank == 0:
    os.mkfifo(gate)
weight = tf.Variable(tf.zeros([MEGABYTES << 18]))
push = tf.placeholder_with_default(0.0, [])
optimizer = kungfu.PairAveragingOptimizer(tf.train.GradientDescentOptimizer(1))
train = optimizer.minimize(-push * tf.reduce_sum(weight))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


with tf.train.MonitoredSession(hooks=[kungfu.BroadcastGlobalVariablesHook()]) as session:
    if rank == 1:
        session.run(train, {push: 8})
    kungfu.run_barrier()
    if rank == 2:
        ctypes.PyDLL(None).open(bytes(gate), os.O_RDONLY)
        for _ in range(20):
            session.run(train)
    if rank == 0:
        peaks = []
        for _ in range(STEPS):
            session.run(train)
            peaks.append(peak_megabytes())
        gate.open("w").close()
        assert peaks[-1] - peaks[20] < 30 * MEGABYTES, peaks
    # Only the model of rank 1, served after it has left, can have moved the others.
    np.testing.assert_array_less(4, session.run(weight))
print("finished")
