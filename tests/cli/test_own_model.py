"""The text example as a user has it: in a folder of their own, with gradwire installed."""

import shutil
import subprocess
import sys

import pytest

from gradwire.errors import UsageError
from tests.cli.jobs import ONE_THREAD, result_in
from tests.jobs.commands import run, working_in
from tests.ranks import CHECKOUT, TIMEOUT_SECONDS, run_cli

PACKAGED = ("gradwire", "grace_dl", "README.md", "setup.cfg", "pyproject.toml")
OWN_JOB = ("--model", "next_character.py", "--data", "book.txt", "--set", "width=24", "length=16")


def install(root):
    """Returns the options that start the installed command in the user's folder."""
    source, site, home = root / "source", root / "site", root / "my project"
    source.mkdir(), home.mkdir()
    for name in PACKAGED:
        copy = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
        copy(CHECKOUT / name, source / name)
    pip = [sys.executable, "-I", "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--quiet", "--target", site, source], check=True, timeout=TIMEOUT_SECONDS)
    shutil.rmtree(source)
    for name in ("next_character.py", "block_sign.py"):
        shutil.copy(CHECKOUT / "examples" / name, home)
    shutil.copy(CHECKOUT / "README.md", home / "book.txt")
    env = {**ONE_THREAD, "PYTHONPATH": site}
    return {"program": site / "bin" / "gradwire", "cwd": home, "env": env}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install(tmp_path_factory.mktemp("installed"))


def succeed_quietly(*words, **options):
    job = run_cli(*words, **options)
    assert (job.returncode, job.stderr) == (0, ""), job.stdout + job.stderr
    return job


def test_the_installed_command_trains_it_with_the_users_compressor(installed):
    flags = ("--compressor", "block_sign.py:BlockSign", "--steps", 3, "--model-dir", "job")
    succeed_quietly(*OWN_JOB, *flags, "--np", 1, **installed)
    result = result_in(installed["cwd"] / "job")
    assert result["steps"] == 3 and result["bytes_per_step"] < result["dense_bytes_per_step"] / 3
    assert (installed["cwd"] / "job/report.html").exists()


@pytest.mark.parametrize(
    "flags, message",
    [
        (("--compressor", "topq"), "Did you mean topk"),
        (("--model", "next_charakter.py"), "no such file"),
        (("--model", "unett"), "Did you mean unet"),
        (("--stepz", "3"), "Did you mean --steps"),
    ],
)
def test_a_misspelt_name_is_refused_before_ranks_start(installed, flags, message):
    """No rank could start with this transport."""
    env = {**installed["env"], "OMPI_MCA_pml": "none_such"}
    job = run_cli(*OWN_JOB, *flags, **{**installed, "env": env})
    assert job.returncode == 2 and len(job.stderr.splitlines()) == 1 and message in job.stderr
    assert not (installed["cwd"] / "runs").exists()


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "flags, message",
    [
        (("--set", "widht=3"), "Did you mean width"),
        (("--compressor", "block_sign.py:BlockSine"), "Did you mean BlockSign"),
    ],
)
def test_the_ranks_refuse_a_misspelt_name_from_the_users_code(shared_dir, flags, message):
    places = ("--data", CHECKOUT / "README.md", "--model-dir", shared_dir / "job")
    with working_in(CHECKOUT / "examples"), pytest.raises(UsageError, match=message):
        run("--model", "next_character.py", *places, *flags)
    assert not (shared_dir / "job").exists()
