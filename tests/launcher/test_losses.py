"""Jobs under --min-hosts, on three hosts that are network namespaces."""

import signal

import pytest

from gradwire.launcher.namespaces import NamespacesUnavailableError, linked_hosts
from tests.launcher.jobs import LEAVING_JOB, LIMIT_SECONDS
from tests.launcher.test_hosts import processes_on, start
from tests.processes import wait_until
from tests.ranks import finish


@pytest.fixture
def hosts():
    try:
        with linked_hosts(3) as made:
            yield made
    except NamespacesUnavailableError as error:
        pytest.skip(str(error))


def await_size(job, size):
    assert job.stdout.readline().startswith(f"start {size}"), finish(job).stderr


def test_a_job_follows_a_silence_a_return_a_notice_and_its_host_file(hosts, tmp_path):
    listed = tmp_path / "hosts.txt"
    listed.write_text("host0\nhost1\n")
    plan = ["wait", "save=0", "save=0", "save=0", "end"]
    job = start(hosts, "launch", "--hosts", listed, "--min-hosts", 1, LEAVING_JOB, tmp_path, *plan)
    await_size(job, 2)
    hosts.set_connected(1, False)
    await_size(job, 1)
    hosts.set_connected(1, True)
    await_size(job, 2)
    listed.write_text("host0\nhost1\nhost2 slots=2\n")
    await_size(job, 4)
    for process in processes_on(hosts, 2):
        process.send_signal(signal.SIGTERM)
    result = finish(job, LIMIT_SECONDS)

    assert (result.returncode, result.stdout.split()[:2]) == (0, ["start", "2"]), result.stderr
    for words in (
        "rank 1: its host, host1, has stopped answering",
        "host1 can join; step 7 is saved",
        "host2 can join; step 7 is saved",
        "host2 must leave; step 7 is saved",
    ):
        assert words in result.stderr
    wait_until(lambda: not hosts.processes(0) and not hosts.processes(2))


def test_three_failures_leave_a_host_out_and_too_few_end_the_job(hosts, tmp_path):
    flags = ("--min-hosts", 3, "--host-timeout", 1)
    job = start(hosts, "launch", *flags, LEAVING_JOB, tmp_path, *["SIGKILL"] * 4)
    result = finish(job, LIMIT_SECONDS)

    assert result.returncode == 1 and result.stdout.count("start 3") == 3
    assert "host2 is left out: it has failed 3 times in 10 minutes" in result.stderr
    assert "fewer than 3 host(s) were there for 1 s" in result.stderr.splitlines()[-1]


def test_an_exception_is_no_loss_of_a_host(hosts, tmp_path):
    flags = ("--hosts", "host0,nowhere,host1", "--min-hosts", 1)
    result = finish(start(hosts, "launch", *flags, LEAVING_JOB, tmp_path, "raise"), LIMIT_SECONDS)

    assert (result.returncode, result.stdout) == (1, "start 2 None\n")
    assert "nowhere is left out: no route to nowhere" in result.stderr
    assert result.stderr.endswith("error on rank 1: ValueError: by chance\n")
