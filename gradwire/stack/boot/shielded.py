"""`shielded.py PROGRAM ...` becomes that program, with SIGTERM blocked.

A scheduler signals every process of a job, and Open MPI's daemon would kill ranks that are saving.
"""

import os
import signal
import sys

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    os.execv(sys.argv[1], sys.argv[1:])
