"""A set-up is done once, survives being cut off or started twice, and says why it failed."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gradwire.stack.choice import own_stack
from tests.processes import is_running, wait_until
from tests.ranks import finish

SETUP = Path(__file__).with_name("small_setup.py")


def start(folder, command="true", **env):
    return subprocess.Popen(
        [sys.executable, SETUP, folder, command],
        env={**own_stack().environment(), **env},
        stderr=subprocess.PIPE,
        text=True,
    )


def run(folder, command="true", **env):
    return finish(start(folder, command, **env), 60)


def steps_run(folder):
    return (folder / "runs").read_text().split()


def test_a_finished_set_up_is_silent_and_writes_nothing(tmp_path):
    assert "[3/3] third" in run(tmp_path).stderr
    (tmp_path / "lock").unlink()
    again = run(tmp_path)

    assert (again.returncode, again.stderr) == (0, "")
    assert steps_run(tmp_path) == ["first", "second", "third"]
    assert not (tmp_path / "lock").exists()


def test_of_four_started_at_once_one_does_the_work(tmp_path):
    first = start(tmp_path, "for _ in $(seq 600); do [ -e ../go ] || sleep 0.1; done")
    wait_until((tmp_path / "runs").exists)
    others = [start(tmp_path) for _ in range(3)]
    notices = [other.stderr.readline() for other in others]
    (tmp_path / "go").touch()

    assert all(notice.startswith("Waiting for another set-up") for notice in notices)
    assert [finish(process, 60).returncode for process in (first, *others)] == [0] * 4
    assert steps_run(tmp_path) == ["first", "second", "third"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_one_that_is_cut_off_leaves_no_process_and_the_next_mends_it(number, tmp_path):
    compiler = tmp_path / "half" / "pid"
    setup = start(tmp_path, "mkdir ../half; sleep 600 & echo $! > pid; mv pid ../half; wait")
    wait_until(compiler.exists)
    setup.send_signal(number)
    finish(setup, 30)
    wait_until(lambda: not is_running(int(compiler.read_text())))
    mended = run(tmp_path)

    assert mended.returncode == 0 and "earlier attempt" in mended.stderr
    assert steps_run(tmp_path) == ["first", "second", "second", "third"]
    assert not compiler.parent.exists()


@pytest.mark.parametrize(
    "command, cause",
    [
        ("LC_ALL=C head -c 9 /dev/zero > /dev/full", "the disk is full"),
        ("echo 'x.cc:3: unknown type'; exit 4", "exited with code 4.\n    x.cc:3: unknown type"),
    ],
)
def test_a_failure_names_the_step_the_cause_and_the_log(command, cause, tmp_path):
    result = run(tmp_path, command)

    assert result.returncode == 1
    assert 'failed at "second"' in result.stderr and cause in result.stderr
    assert str(tmp_path / "setup.log") in result.stderr
    assert run(tmp_path).returncode == 0


def test_too_small_a_disk_is_refused_before_the_step(tmp_path):
    result = run(tmp_path, NEEDS_BYTES=str(10**18))

    assert result.returncode == 1 and "needs 1000000000.0 GB" in result.stderr
    assert not (tmp_path / "runs").exists()


def test_a_folder_that_has_moved_is_set_up_again(tmp_path):
    run(tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    run(tmp_path / "new")

    assert steps_run(tmp_path / "new") == ["first", "second", "third"] * 2
