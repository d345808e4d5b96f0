"""`python run.py test tests/real/check_scripts.py`: scripts that take too long for the suite."""

import gzip
import os
import re
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from gradwire.launcher.namespaces import NamespacesUnavailableError, linked_hosts
from tests.kungfu.test_pair import check_the_uneven_job
from tests.launcher.test_other_starters import TOP_K, assert_right, run
from tests.processes import wait_until
from tests.ranks import CHECKOUT, RUN_PY, finish, launch, start_cli
from tests.test_examples import BLOCKS, RESIZING, run_the_documentation


@pytest.mark.parametrize("name", RESIZING)
def test_the_documented_resize_runs(name, tmp_path):
    (tmp_path / "example.py").write_text(BLOCKS[name] + "print('ended among', hvd.size())\n")
    job = finish(start_cli("launch", "example.py", cwd=tmp_path))
    assert job.returncode == 0 and "Warning" not in job.stderr, job.stderr
    assert re.findall(r"ended among (\d)", job.stdout) == ["2", "2", "1"]


def write_generated_digits(folder, spacing=2):
    """Noise with a bright row whose height is the label, in MNIST's files."""
    random = np.random.RandomState(0)
    for split, count in (("train", 1280), ("t10k", 200)):
        labels = random.randint(0, 20 // spacing, count).astype(np.uint8)
        images = random.randint(0, 100, (count, 28, 28)).astype(np.uint8)
        images[np.arange(count), 4 + spacing * labels] = 255
        for kind, array in (("images", images), ("labels", labels)):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            path = folder / f"{split}-{kind}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes(), 1))


def test_the_mnist_example_learns_and_resumes_exactly_after_a_kill(tmp_path):
    write_generated_digits(tmp_path)

    def start(folder):
        script = CHECKOUT / "examples" / "mnist_monitored_session.py"
        flags = ("--data", tmp_path, "--steps", 120, "--checkpoint-every", 10)
        return start_cli("launch", script, *flags, "--model-dir", tmp_path / folder)

    def outcomes(job):
        assert job.returncode == 0, job.stderr
        return re.findall(r"step 120  test accuracy (\S+)  weights (\w+)", job.stdout)

    calm = outcomes(finish(start("calm")))
    assert len(calm) == 2 and calm[0] == calm[1] and float(calm[0][0]) > 0.95

    victim = start("killed")
    wait_until(lambda: list((tmp_path / "killed").glob("model.ckpt-20.*")), 120)
    victim.kill()
    assert "test accuracy" not in finish(victim).stdout
    resumed = finish(start("killed"))
    assert outcomes(resumed) == calm and "step 0 " not in resumed.stdout


def test_the_mnist_example_learns_beside_a_preprocessor(tmp_path):
    script = CHECKOUT / "examples" / "mnist_preprocessing_ranks.py"
    write_generated_digits(tmp_path, spacing=5)
    job = launch(script, 3, "--data", tmp_path, "--steps", 60, "--model-dir", tmp_path / "job")
    assert job.returncode == 0 and job.stderr == "", job.stderr
    first, second = re.findall(r"step 60  test accuracy (\S+)  weights (\w+)", job.stdout)
    assert first == second and float(first[0]) > 0.9


@pytest.mark.parametrize("controller", ["--mpi", "--gloo"])
def test_horovodrun(controller, tmp_path):
    script = tmp_path / "top_k.py"
    script.write_text(TOP_K)
    horovodrun = shutil.which("horovodrun", path=f"{Path(sys.executable).parent}:{os.defpath}")
    command = [horovodrun, controller, "-np", 2, sys.executable, RUN_PY, "launch", script]
    try:
        # horovodrun listens on every interface that it can see.
        with linked_hosts(2) as hosts:
            result = run(hosts.command(0, *command))
    except NamespacesUnavailableError as error:
        pytest.skip(str(error))

    assert_right(result, gloo=controller == "--gloo")


def test_a_frozen_rank_and_one_that_has_left_hold_nobody_up_over_tcp(tmp_path):
    check_the_uneven_job("self,tcp", tmp_path)


def test_the_benchmark_example_times_a_network():
    flags = ("--model", "small", "--batch-size", 1, "--rounds", 2, "--batches-per-round", 1)
    job = launch(CHECKOUT / "examples" / "synthetic_benchmark.py", 2, *flags, "--warmup-batches", 1)
    assert job.returncode == 0 and "Warning" not in job.stderr, job.stderr
    assert float(re.search(r"(\S+) images/s on 2 rank", job.stdout).group(1)) > 0
    assert "replicas agree" in job.stdout


def test_the_documentation_for_two_ranks_runs(tmp_path):
    run_the_documentation(2, tmp_path)
