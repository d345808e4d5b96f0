"""The private stack's pins, its failures before any download, and its view of the host."""

import errno
import fcntl
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from gradwire.errors import GradwireWarning
from gradwire.stack import Stack, onednn
from gradwire.stack.installation import Installation, InstallStage
from gradwire.stack.private import read_lock
from tests.ranks import CHECKOUT, run_cli


def set_up(home, **env):
    """Runs `setup` under a Python that sees no packages, and so no stack of its own."""
    return run_cli("setup", python=(sys.executable, "-S"), env={"GRADWIRE_HOME": home, **env})


@pytest.mark.parametrize("name", ["conda", "pip", "compiled", "installer", "onednn", "cuda"])
def test_every_package_is_pinned_by_name_and_version(name):
    pattern = r"[\w.-]+=[\w.]+=\w+" if name in ("conda", "onednn", "cuda") else r"[\w.-]+==[\w.]+"
    pins = read_lock(name)

    assert pins and [pin for pin in pins if not re.fullmatch(pattern, pin)] == []


def test_onednn_suits_the_libraries_that_the_stack_has_loaded():
    assert {pin for pin in read_lock("onednn") if "onednn" not in pin} <= set(read_lock("conda"))


def test_onednn_is_left_out_without_a_network_and_only_setup_tries_again(
    tmp_path, monkeypatch, capfd
):
    for name, value in {
        "GRADWIRE_HOME": tmp_path,
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(os, "confstr", lambda name: "glibc 2.28")
    for tries_again, tries in [(False, True), (False, False), (True, True)]:
        onednn.ensure_onednn(tries_again)
        assert ("going on with TensorFlow's slower kernels" in capfd.readouterr().err) == tries


def test_an_old_glibc_gets_no_onednn(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWIRE_HOME", str(tmp_path))
    monkeypatch.setattr(os, "confstr", lambda name: "glibc 2.17")
    monkeypatch.setattr(sys, "base_prefix", str(onednn.private_folder() / "env"))
    onednn.ensure_onednn(tries_again=True)
    assert not list(tmp_path.iterdir()) and onednn.onednn_prefix() is None
    assert onednn.why_no_onednn() == "oneDNN needs glibc 2.28, and this host has 2.17"


def test_no_network_is_named_as_the_cause(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {name: None for name in os.environ if name.startswith("PIP_")}
        env.update(
            PIP_CONFIG_FILE=os.devnull,
            PIP_INDEX_URL=f"http://127.0.0.1:{closed.getsockname()[1]}/simple",
            PIP_RETRIES="1",
            PIP_USER="1",  # It would make pip refuse the command before trying the network.
            no_proxy="127.0.0.1",
        )
        result = set_up(tmp_path, **env)

    (log,) = tmp_path.glob("stacks/*/setup.log")
    assert result.returncode == 1
    assert "the network is out of reach" in result.stderr and str(log) in result.stderr
    assert "Traceback" not in result.stderr


def test_a_python_without_pip_gets_one_sentence(tmp_path):
    venv.create(tmp_path / "bare")
    result = run_cli(
        "setup", python=[tmp_path / "bare/bin/python"], env={"GRADWIRE_HOME": tmp_path}
    )

    (message,) = result.stderr.splitlines()
    assert result.returncode == 1 and "python3-pip" in message


@pytest.mark.parametrize("system, name", [("Darwin", "macOS"), ("Windows", "Windows")])
def test_another_system_gets_one_sentence(system, name):
    code = f"""
import os, platform, runpy, sys
platform.system, sys.modules["fcntl"] = lambda: {system!r}, None
del os.sched_getaffinity
runpy.run_path(sys.argv[1], run_name="__main__")
"""
    result = run_cli(python=(sys.executable, "-c", code), cwd=CHECKOUT)

    (message,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"only on Linux, not on {name}" in message


def test_a_home_without_locks_is_used_with_a_warning(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)
    installation = Installation(tmp_path, [InstallStage("only", [["true"]], os.environ)])
    with pytest.warns(GradwireWarning, match="cannot be locked"):
        installation.complete("Setting up.")
    assert installation.is_complete()


@pytest.mark.parametrize("home, cause", [("file/home", "Not a directory"), ("my home", "spaces")])
def test_an_unusable_home_is_one_plain_message(home, cause, tmp_path):
    (tmp_path / "file").touch()
    result = set_up(tmp_path / home)

    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert cause in message and "Set GRADWIRE_HOME" in message


def test_the_users_path_cannot_shadow_a_pinned_package(tmp_path, monkeypatch):
    own, foreign = tmp_path / "project", tmp_path / "lib" / "python3.11" / "site-packages"
    for path in (own / "six.py", own / "mine.py", foreign / "theirs.py"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.setenv("PYTHONPATH", f"{foreign}:{own}")
    stack = Stack(Path(sys.executable), is_private=True)
    source = """
import importlib.util, json
specs = map(importlib.util.find_spec, ["six", "mine", "theirs"])
print(json.dumps([spec and spec.origin for spec in specs]))
"""
    output = subprocess.check_output(stack.command(["-c", source]), env=stack.environment())
    six, mine, theirs = json.loads(output)

    assert not six.startswith(str(own))
    assert (mine, theirs) == (str(own / "mine.py"), None)


def test_of_the_hosts_packages_only_gradwire_is_visible(tmp_path):
    host = tmp_path / "site-packages"
    shutil.copytree(CHECKOUT / "gradwire", host / "gradwire")
    (host / "neighbour.py").touch()
    (tmp_path / "job.py").write_text(
        "import gradwire, importlib.util\n"
        "print(gradwire.__file__, importlib.util.find_spec('neighbour'))"
    )
    start = f"import sys; sys.path.insert(0, {str(host)!r}); import gradwire.stack.choice as c; "
    command = [sys.executable, "-I", "-c", start + "c.own_stack().run(['job.py'])"]
    output = subprocess.check_output(command, cwd=tmp_path, env=dict(os.environ), text=True)

    assert output.split() == [str(host / "gradwire" / "__init__.py"), "None"]
