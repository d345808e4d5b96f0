"""A frozen rank is named and ends the job. A busy rank, or a suspended job, is left alone."""

import time

from gradwire.launcher.stalls import Absence, StallLog
from tests.launcher.jobs import LIMIT_SECONDS, assert_gone, await_start, start_plan
from tests.ranks import finish, run_cli

SLOW_THEN_HUNG = """
import ctypes, subprocess, sys, threading, time
import horovod.tensorflow as hvd
import tensorflow as tf

hvd.init()
session = tf.Session()
total = hvd.allreduce(tf.random.uniform([8]), name="meeting")
SPIN = "import time; end = time.time() + 3.5\\nwhile time.time() < end: pass"


def in_a_thread():
    thread = threading.Thread(target=exec, args=(SPIN, {}))
    thread.start()
    thread.join()


def in_a_child_while_holding_the_gil():
    ctypes.PyDLL(None).system(f"{sys.executable} -c '{SPIN}'".encode())


for rank, work in enumerate([in_a_thread, in_a_child_while_holding_the_gil]):
    if hvd.rank() == rank:
        work()
        print(work.__name__)
    session.run(total)
if hvd.rank() == 1:
    threading.Event().wait()
session.run(total)
"""


def test_a_stopped_or_stuck_rank_and_a_silent_agent_are_named(tmp_path):
    job = start_plan(tmp_path, "SIGSTOP stuck wait", "--freeze-timeout", 1, "--max-restarts", 2)
    job.stdout.readline()
    job.stdout.readline()
    family = await_start(job)
    (agent,) = [each for each in family[1:3] if each.environ()["OMPI_COMM_WORLD_RANK"] == "0"]
    agent.suspend()
    result = finish(job, LIMIT_SECONDS)

    first, second, last = result.stderr.splitlines()
    assert "restart 1 of 2, after an error on rank 1: frozen: its process has been stopped" in first
    assert "rank 1: frozen: its process has been stuck in the kernel" in second
    assert "rank 0: frozen: its agent or its host has been silent for 1 s" in last
    assert result.returncode == 1
    assert_gone(family)


def test_a_job_that_is_suspended_and_continued_goes_on(tmp_path):
    job = start_plan(tmp_path, "save=0", "--freeze-timeout", 1.5)
    family = await_start(job)
    everyone = [family[0].parent(), *family]
    for each in reversed(everyone):
        each.suspend()
    time.sleep(2.5)
    for each in everyone:
        each.resume()
    time.sleep(0.5)
    job.terminate()

    assert finish(job, LIMIT_SECONDS).stderr == "gradwire: stopped by SIGTERM; step 7 is saved.\n"


def test_a_hung_rank_is_named_and_a_busy_one_is_not(tmp_path):
    (tmp_path / "script.py").write_text(SLOW_THEN_HUNG)
    result = run_cli("launch", "--freeze-timeout", 1, tmp_path / "script.py", timeout=90)

    assert result.stdout.split() == ["in_a_thread", "in_a_child_while_holding_the_gil"]
    (line,) = result.stderr.splitlines()
    assert "rank 1: frozen: others wait for it in" in line and "meeting" in line
    assert result.returncode == 1


def test_stall_warnings_show_once_a_minute_and_the_rank_most_missed_is_blamed():
    opening = b"[now: W stall_inspector.cc:107] One or more tensors were submitted to be reduced\n"
    lines = [opening, b"Missing ranks:\n", b"0: [input]\n", b"1: [input, grad]\n", b"mine\n"]
    log = StallLog(check_seconds=15)
    shown = [b"".join(log.sift(0, line, now) for line in lines) for now in range(15, 90, 15)]

    assert shown == [*[b"mine\n"] * 3, b"".join(lines), b"mine\n"]
    assert log.most_missed() == Absence(reporter=0, rank=1, collective="grad")
