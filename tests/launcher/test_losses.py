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


def test_three_failures_leave_a_host_out_and_six_without_a_checkpoint_end_the_job(hosts, tmp_path):
    job = start(
        hosts,
        "launch",
        "--hosts",
        "host0,host2",
        "--min-hosts",
        1,
        LEAVING_JOB,
        tmp_path,
        *["SIGKILL"] * 7,
    )
    result = finish(job, LIMIT_SECONDS)

    assert [line.split()[1] for line in result.stdout.splitlines()] == list("222111")
    assert "host2 is left out: it has failed 3 times in 10 minutes" in result.stderr
    assert result.returncode == 137 and "6 starts in a row have failed" in result.stderr


def test_too_few_hosts_end_the_job_after_a_wait(hosts, tmp_path):
    flags = ("--hosts", "host0,nowhere", "--min-hosts", 2, "--host-timeout", 1)
    result = finish(start(hosts, "launch", *flags, LEAVING_JOB, tmp_path, "end"), LIMIT_SECONDS)

    assert (result.returncode, result.stdout) == (1, "")
    assert "fewer than 2 host(s) were there for 1 s" in result.stderr.splitlines()[-1]


def test_a_launcher_that_was_cut_off_gives_way_to_a_later_one(hosts, tmp_path):
    words = ("launch", "--min-hosts", 2, LEAVING_JOB, tmp_path, "save=0", "end")
    hosts.set_connected(0, False)
    first = start(hosts, *words)
    assert any("Waiting up to" in line for line in first.stderr)
    later = start(hosts, *words, host=1)
    await_size(later, 2)
    refused = finish(start(hosts, *words, host=2), LIMIT_SECONDS)
    hosts.set_connected(0, True)

    assert "This job is running already, from host1." in refused.stderr
    assert "the job goes on from host1" in finish(first, LIMIT_SECONDS).stderr
    assert finish(later, LIMIT_SECONDS).stdout.startswith("start 3")


def test_an_exception_is_no_loss_of_a_host(hosts, tmp_path):
    flags = ("--hosts", "host0,nowhere,host1", "--min-hosts", 1)
    result = finish(start(hosts, "launch", *flags, LEAVING_JOB, tmp_path, "raise"), LIMIT_SECONDS)

    assert (result.returncode, result.stdout) == (1, "start 2 None\n")
    assert "nowhere is left out: no route to nowhere" in result.stderr
    assert result.stderr.endswith("error on rank 1: ValueError: by chance\n")
