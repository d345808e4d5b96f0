"""Ctrl-C and SIGTERM leave a script the time for a save of its own."""

import os
import signal
import time

import pytest

from tests.launcher.jobs import LIMIT_SECONDS, assert_gone, await_start
from tests.ranks import finish, start_cli

# Rank 1 ends at once, while rank 0 saves.
SAVING = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.default_int_handler)
is_first = os.environ["OMPI_COMM_WORLD_RANK"] == "0"
try:
    if is_first:
        print("start")
    time.sleep(100)
except KeyboardInterrupt:
    if not is_first:
        sys.exit(1)
    print("saving")
    time.sleep(float(sys.argv[1]))
    print("saved")
"""


def start_saving(folder, seconds, timeout):
    (folder / "saving.py").write_text(SAVING)
    words = "launch", "--stop-timeout", timeout, folder / "saving.py", seconds
    job = start_cli(*words, start_new_session=True)
    return job, await_start(job)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_scripts_own_save_is_awaited(number, tmp_path):
    job, family = start_saving(tmp_path, seconds=3.5, timeout=50)
    # Twice at once, as timeout(1) does.
    job.send_signal(number)
    os.killpg(job.pid, number)
    result = finish(job, LIMIT_SECONDS)

    assert (result.returncode, result.stdout) == (128 + number, "saving\nsaved\n")
    assert "the ranks have 50 s to end" in result.stderr
    assert_gone(family)


@pytest.mark.parametrize("timeout, is_repeated", [(1, False), (600, True)])
def test_the_timeout_or_a_second_ctrl_c_cuts_the_save_short(timeout, is_repeated, tmp_path):
    job, family = start_saving(tmp_path, seconds=100, timeout=timeout)
    os.killpg(job.pid, signal.SIGINT)
    assert job.stdout.readline() == "saving\n"
    if is_repeated:
        time.sleep(0.7)
        os.killpg(job.pid, signal.SIGINT)
    result = finish(job, LIMIT_SECONDS)

    assert (result.returncode, result.stdout) == (130, "")
    assert_gone(family)
