"""The text example as a user has it: in a folder of their own, with gradwire installed."""

import csv
import json
import shutil
import subprocess
import sys

import pytest

from tests.cli.jobs import ONE_THREAD, result_in
from tests.processes import wait_until
from tests.ranks import CHECKOUT, TIMEOUT_SECONDS, finish, run_cli, start_cli

PACKAGED = ("gradwire", "grace_dl", "README.md", "setup.cfg", "pyproject.toml")
JOB = ("--model", "next_character.py", "--data", "book.txt", "--set", "width=24", "length=16")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The options that start the installed command in the user's folder."""
    root = tmp_path_factory.mktemp("installed")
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


def succeed(*words, **options):
    job = run_cli(*words, **options)
    assert (job.returncode, job.stderr) == (0, ""), job.stdout + job.stderr
    return job


def test_it_gets_the_whole_tool(installed):
    home, length = installed["cwd"], ("--steps", 210, "--evaluations", 3)
    compressors = ("--compressors", "topk,block_sign.py:BlockSign")
    succeed("compare", *JOB, *length, *compressors, "--model-dir", "compared", **installed)
    with (home / "compared/compare.csv").open() as table:
        accuracies = {row["compressor"]: float(row["accuracy"]) for row in csv.DictReader(table)}
    # Always guessing a space is right for about a sixth of English.
    assert list(accuracies) == ["topk", "BlockSign"] and min(accuracies.values()) > 0.22
    calm = result_in(home / "compared/topk")

    flags = (*JOB, *length, "--compressor", "topk", "--model-dir", "job")
    victim = start_cli(*flags, **installed)
    wait_until(lambda: (home / "job/model.ckpt-70.ranks.json").exists(), 120)
    victim.kill()
    assert "Results" not in finish(victim).stdout
    assert "Resuming" in run_cli(*flags, **installed).stdout
    assert result_in(home / "job")["weights_sha256"] == calm["weights_sha256"]
    runs = json.loads((home / "job/runs.json").read_text())["runs"]
    assert [each.get("ending") for each in runs] == [None, "finished"]

    trained = ("--model", "next_character", "--model-dir", "job")
    for ranks in (1, 3):
        succeed("evaluate", *trained, "--np", ranks, "--out", ranks, **installed)
        assert result_in(home / str(ranks))["metrics"] == calm["metrics"]
    succeed("export", *trained, **installed)
    assert (home / "job/export/saved_model.pb").exists()


@pytest.mark.parametrize(
    "flags, message",
    [
        (("--set", "widht=3"), "Did you mean width"),
        (("--compressor", "block_sign.py:BlockSine"), "Did you mean BlockSign"),
        (("--compressor", "topq"), "Did you mean topk"),
        (("--model", "next_charakter.py"), "no such file"),
        (("--model", "unett"), "Did you mean unet"),
        (("--stepz", "3"), "Did you mean --steps"),
    ],
)
def test_a_misspelt_name_is_refused_before_ranks_start(installed, flags, message):
    """No rank could start with this transport."""
    env = {**installed["env"], "OMPI_MCA_pml": "none_such"}
    job = run_cli(*JOB, *flags, **{**installed, "env": env})
    assert job.returncode == 2 and len(job.stderr.splitlines()) == 1 and message in job.stderr
    assert not (installed["cwd"] / "runs").exists()
