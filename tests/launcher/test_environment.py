"""A rank's place, its share of the cores, its allocator and its GPU."""

import json
import os
import subprocess
import sys

import pytest

from gradwire.runtime.cores import cgroup_cores
from gradwire.runtime.placement import Placement, find_placement
from gradwire.stack.choice import own_stack


def evaluate(source, **env):
    """Runs code in a new process that has none of our settings, and returns what it prints."""
    command = [sys.executable, "-c", f"import json\nfrom gradwire.runtime import *\n{source}"]
    environ = {**own_stack().environment(), **env}
    return json.loads(subprocess.check_output(command, env=environ, timeout=60))


def test_a_slurm_step_is_a_job_and_a_batch_script_is_not():
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "7"}
    step = {
        "SLURM_PROCID": "5",
        "SLURM_LOCALID": "1",
        "SLURM_NODEID": "2",
        "SLURM_STEP_NUM_TASKS": "7",
        "SLURM_STEP_TASKS_PER_NODE": "2(x2),3",
    }

    assert find_placement(batch) is None
    assert find_placement(step) == Placement(rank=5, size=7, local_rank=1, local_size=3)


@pytest.mark.parametrize(
    "membership, files, cores",
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("3:cpu:/docker/x", {"cpu/cpu.cfs_quota_us": "50\n", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_the_tightest_cgroup_quota_counts(membership, files, cores, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert cgroup_cores(tmp_path / "membership", tmp_path) == cores


def test_threads_follow_the_affinity_mask():
    core = min(os.sched_getaffinity(0))
    source = f"import os; os.sched_setaffinity(0, [{core}]); print(threads_per_rank())"

    assert evaluate(source) == 1


@pytest.mark.parametrize("env, is_kept", [({}, True), ({"MALLOC_MMAP_THRESHOLD_": "4096"}, False)])
def test_freed_memory_is_kept_unless_the_user_says_otherwise(env, is_kept):
    source = """
import resource
prepare_rank()
def page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [b"x" * (30 << 20) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print([page_faults(), page_faults()])
"""
    first, second = evaluate(source, **env)

    assert (second < first / 10) == is_kept


@pytest.fixture
def gpu_host(tmp_path):
    """Asks about a host whose nvidia-smi and TensorFlow build are made up from the arguments.

    tests/real/check_gpu_stack.py reads the real build, which gives its CUDA as "10".
    """

    def ask(capabilities, cuda, **env):
        rows = "".join(f"{n}, GPU-{n}f, Card, {c}\\n" for n, c in enumerate(capabilities))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{rows}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        platform = tmp_path / "tensorflow" / "python" / "platform"
        platform.mkdir(parents=True)
        (tmp_path / "tensorflow" / "__init__.py").touch()
        build = f"is_cuda_build = {bool(cuda)}\ncuda_version_number = '{cuda}'"
        (platform / "build_info.py").write_text(build)
        source = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
from gradwire.runtime.gpus import gpu_warnings
import ctypes; ctypes.CDLL = str  # There is no driver to load.
print(json.dumps([[gpu_for_rank(rank) for rank in range(3)], " ".join(gpu_warnings(3))]))
"""
        env.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(capabilities)))))
        return evaluate(source, PATH=str(tmp_path), **env)

    return ask


@pytest.mark.parametrize(
    "visible, devices, warning",
    [
        ("0,1,2", ["0", "1", "2"], ""),
        ("2,GPU-0f", ["0", "1", "0"], "3 ranks share 2 GPU(s) on this host."),
        ("", [None] * 3, ""),
        ("-1,0", [None] * 3, ""),
    ],
)
def test_each_rank_gets_one_of_the_visible_gpus(gpu_host, visible, devices, warning):
    assert gpu_host([8.0] * 3, "11.4", CUDA_VISIBLE_DEVICES=visible) == [devices, warning]


def test_a_gpu_that_was_named_and_is_not_there_is_reported(gpu_host):
    assert (
        "lists none that CUDA_VISIBLE_DEVICES=3"
        in gpu_host([7.0], "10", CUDA_VISIBLE_DEVICES="3")[1]
    )


@pytest.mark.parametrize(
    "capability, cuda, need",
    [
        (8.6, "10", "nvidia-tensorflow"),
        (8.6, None, "nvidia-tensorflow"),
        (7.0, None, "setup --gpu"),
        (3.0, "10", "3.5"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_told_what_it_needs(gpu_host, capability, cuda, need):
    _, warning = gpu_host([capability] * 2, cuda)

    assert warning.count("cannot use the Card") == 1 and need in warning
