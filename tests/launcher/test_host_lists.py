"""--hosts, as people type it and as their editors and schedulers save it."""

import pytest

from gradwire.errors import SetupError, UsageError
from gradwire.jobs.doctor import require_agreement
from gradwire.launcher import JobOptions, read_hosts

EXPECTED = (("a", 2), ("b.example", 1))


@pytest.mark.parametrize("text", ["a:2,b.example:1", " a:2 , b.example,", "a,b.example,A"])
def test_lists(text):
    assert read_hosts(text) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb.example slots=1\n",
        "# Büro, 2nd floor\n\n  a\tslots = 2 max_slots=8 # fast\nb.example max-slots=1",
        "a:2\nb.example\n",
        "a max-slots=4 slots=2\nb.example\n",
        "a\na\nb.example\n",
        "a 2\nb.example 1\n",
    ],
)
def test_files(text, tmp_path):
    path = tmp_path / "cluster"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            path.write_bytes(text.replace("\n", newline).encode(encoding))
            assert read_hosts(str(path)) == EXPECTED


def test_ranges_users_and_ports():
    first, *others = read_hosts("me@a port=2222 slots=2,n[08-10,3].r[1]:4")

    assert (first.login, first.address, first.port, first.slots) == ("me@a", "a", "2222", 2)
    assert others == [(f"n{number}.r1", 4) for number in ("08", "09", "10", "3")]


@pytest.mark.parametrize(
    "line, cause",
    [
        ("b slots=0", "whole number from 1"),
        ("b:two", "not 'two'"),
        ("b:", "not ''"),
        ("b gpus=2", "is not like"),
        ("b c", "is not like"),
        ("b,2", "'2' is not a host name"),
        ("-v", "not a host name"),
        ("b;c", "not a host name"),
        ("$HOST", "not a host name"),
        ("@b", "not a host name"),
        ("-o@b", "not a host name"),
        ("b port=70000", "the port of b must be a whole number from 1 to 65535"),
        ("a port=22", "listed before with another user or port"),
        ("b[3-1]", "runs backwards"),
        ("b[1-999999999]", "may name 100,000 hosts"),
        ("b[1-999][1-999]", "may name 100,000 hosts"),
        ("b[1-", "not a host name"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(line, cause, tmp_path):
    path = tmp_path / "cluster"
    path.write_text(f"# ours\na\n{line}\n")
    with pytest.raises(UsageError) as raised:
        read_hosts(str(path))

    assert f"{path}, line 3: " in str(raised.value) and cause in str(raised.value)


@pytest.mark.parametrize(
    "text, cause", [("", "names no host"), ("hosts.txt", "No such file"), ("/", "Is a directory")]
)
def test_no_hosts(text, cause):
    with pytest.raises(UsageError, match=cause):
        read_hosts(text)


def test_the_slots_are_the_default_and_the_limit_of_np():
    options = JobOptions(hosts=read_hosts("a:2,b:3"))

    assert (options.count_ranks(None), options.count_ranks(4)) == (5, 4)
    with pytest.raises(UsageError, match="more than the 5 slot"):
        options.count_ranks(6)


def test_doctor_names_a_version_that_differs():
    hosts = [("a", {"NumPy": "1.18.5"}), ("b", {"NumPy": "1.18.5"}), ("c", {"NumPy": "1.16.0"})]
    with pytest.raises(SetupError, match="differ: NumPy is 1.18.5 on a but 1.16.0 on c.$"):
        require_agreement(hosts)
