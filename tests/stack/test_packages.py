"""`--requirements`, with the stack's real pip and wheels that the tests build."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from gradwire.cli import main
from gradwire.errors import SetupError, UsageError
from gradwire.stack.choice import own_stack
from gradwire.stack.packages import Requirements, distributions_in
from gradwire.stack.requirements_file import digest_of
from tests.launcher.test_other_starters import run as run_starter
from tests.ranks import RUN_PY, run_cli
from tests.stack.wheels import WITHOUT_INDEX, home_with_our_ops, write_wheel

SCRIPT = """
import os, apple, numpy, pip_seed
os.write(1, f"apple {apple.VERSION}, seed {pip_seed.VERSION}, {numpy.__file__}\\n".encode())
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder. The newest apple needs a NumPy that the stack does not have."""
    wheels = tmp_path / "my project" / "wheels"
    write_wheel(wheels, "apple", "1.0", ["pip_seed", "numpy>=1.16"])
    write_wheel(wheels, "apple", "2.0", ["numpy>=99"])
    write_wheel(wheels, "pip_seed", "1.0")
    write_wheel(wheels, "pip_seed", "2.0")
    for name in ("numpy", "tensorflow_gpu"):
        write_wheel(wheels, name, "99.0")
    home = home_with_our_ops(tmp_path / "home")
    for name, value in {**WITHOUT_INDEX, "GRADWIRE_HOME": str(home)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(wheels.parent)
    return wheels.parent


def write(name, *lines):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(lines) + "\n")
    return Path(name)


def test_ranks_get_the_packages_once_and_the_stack_stays_as_it_is(project):
    stacks_own = Path(np.__file__).parents[1]
    before = sorted(os.listdir(stacks_own))
    write("needs.txt", "--no-index", "--find-links wheels", "-r more/base.txt", "numpy")
    write("more/base.txt", "apple", "-c limits.txt")
    write("more/limits.txt", "pip_seed<2")
    write("script.py", SCRIPT)
    command = ["launch", "--requirements", "needs.txt", "script.py"]
    expected = [f"apple 1.0, seed 1.0, {np.__file__}"] * 2

    # Under mpirun, both ranks want to install at once.
    first = run_starter([own_stack().mpirun(), "-np", 2, sys.executable, RUN_PY, *command])
    assert first.stdout.splitlines() == expected, first.stderr
    assert first.stderr.count("Installing the packages") == 1
    (packages,) = project.parent.glob("home/packages/*/env/lib/*/site-packages")
    assert distributions_in(packages) == ["apple-1.0", "pip_seed-1.0"]
    assert sorted(os.listdir(stacks_own)) == before

    shutil.rmtree("wheels")
    second = run_cli(*command)
    assert (second.stdout.splitlines(), second.stderr) == (expected, "")

    # The check before the ranks start imports the model's file too.
    model = ["import apple", "PARAMS = {'kind': apple.VERSION}", "model_fn = input_fn = print"]
    third = run_cli("--model", write("model.py", *model), *command[1:3], "--set", "kin=1")
    assert third.returncode == 2 and "Did you mean kind?" in third.stderr, third.stderr


@pytest.mark.parametrize(
    "line, message",
    [
        ("apple==2.0", f"another numpy than the stack's {np.__version__}: apple 2.0 depends on"),
        ("horovod[spark]==0.19", "another horovod than the stack's 0."),
        ("./wheels/numpy-99.0-py3-none-any.whl", "another numpy than the stack's"),
        ("tensorflow-gpu", "tensorflow-gpu, which is another TensorFlow"),
    ],
)
def test_another_version_of_the_stacks_packages_is_refused(project, line, message):
    write("needs.txt", "-f wheels", line)
    with pytest.raises(UsageError, match=f"needs.txt needs {message}"):
        Requirements("needs.txt").install(own_stack())


def test_a_failed_installation_does_not_count_and_leaves_nothing_to_the_next(project):
    wanted = Requirements(str(write("needs.txt", "-f wheels", "pear")))
    with pytest.raises(SetupError, match="No matching distribution found for pear"):
        wanted.install(own_stack())
    (packages,) = wanted.folder(own_stack()).glob("env/lib/*/site-packages")
    (packages / "half-1.0.dist-info").mkdir()
    write_wheel(project / "wheels", "pear")
    assert distributions_in(wanted.install(own_stack())) == ["pear-1.0"]


def test_the_digest_follows_all_that_decides_the_packages(project, monkeypatch):
    wheel = write_wheel(project, "plum")
    lines = ['--pre -r "my base.txt"', f"./{wheel.name}[ripe] ; os_name == 'posix'", "fig==${FIG}"]
    file = write("needs.txt", *lines)
    write("my base.txt", "apple", "--constraint=\\", "more/limits.txt")
    write("more/limits.txt", "apple<2")
    digests = [digest_of(file)]
    file.write_bytes("\r\n".join(["# Für uns", "", *lines]).encode("utf-16"))
    assert digest_of(file) == digests[0]

    for change in (
        lambda: write("more/limits.txt", "apple<3"),
        lambda: write_wheel(project, "plum", code="RIPE = True"),
        lambda: monkeypatch.setenv("FIG", "2"),
    ):
        change()
        digests.append(digest_of(file))
    digests += [digest_of(write(f"{name}/needs.txt", "-f .", "apple")) for name in "ab"]
    assert len(set(digests)) == 6


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "--requirements needs.txt: no such file"),
        (b"apple\n-r gone.txt", "needs.txt, line 2: there is no file gone.txt"),
        (b"-rneeds.txt", "line 1: needs.txt includes itself"),
        (b"-e .", "line 1: . is source code"),
        (b"./wheels[extra]", "line 1: ./wheels is source code"),
        (b"# f\xfcr uns\napple", "is not in UTF-8"),
    ],
)
def test_a_file_that_cannot_serve_is_refused_before_any_set_up(project, capsys, content, message):
    if content:
        Path("needs.txt").write_bytes(content)
    assert main.main(["launch", "--requirements", "needs.txt", "-m", "anything"]) == 2
    assert message in capsys.readouterr().err
    assert not (project.parent / "home" / "packages").exists()
