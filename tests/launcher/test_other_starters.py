"""Jobs that mpirun or srun has started. tests/real/check_scripts.py has horovodrun."""

import subprocess
import sys

import pytest

from gradwire.errors import UsageError
from gradwire.runtime.placement import find_placement
from gradwire.runtime.slurm import check_size
from gradwire.stack.choice import own_stack
from tests.ranks import RUN_PY, finish, run_cli

# Rank 0 sends its 4, and rank 1 its 6.
TOP_K = """
import os
import tensorflow as tf
import gradwire.tensorflow as hvd
from gradwire.compression import Allgather, NoneMemory, TopKCompressor

hvd.init()
grc = Allgather(TopKCompressor(0.5), NoneMemory(), hvd.size())
mean = hvd.allreduce(tf.constant([[4.0, 1.0], [1.0, 6.0]][hvd.rank()]), grace=grc)
found = tf.Session().run(mean).tolist()
os.write(1, f"rank {hvd.rank()}: {found}, gloo {bool(hvd.gloo_enabled())}\\n".encode())
"""

AS_ANYONE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
BATCH_SCRIPT = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
STEP = {**BATCH_SCRIPT, "SLURM_STEP_ID": "0"}


def run(command, env=None):
    environ = {**own_stack().environment(), **AS_ANYONE, **(env or {})}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return finish(subprocess.Popen(list(map(str, command)), env=environ, text=True, **pipes), 90)


def assert_right(result, gloo):
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        assert f"rank {rank}: [2.0, 3.0], gloo {gloo}" in result.stdout


@pytest.fixture
def script(tmp_path):
    (tmp_path / "top_k.py").write_text(TOP_K)
    return tmp_path / "top_k.py"


def test_plain_mpirun_within_a_step_of_another_size(script):
    assert_right(run(["mpirun", "-np", 2, sys.executable, script], STEP), gloo=False)


def test_tasks_of_srun_without_pmix_are_refused_before_mpi_starts(script):
    step = {**STEP, "SLURM_JOBID": "7", "SLURM_NODELIST": "a"}
    result = run_cli("launch", script, env=step)
    library = run([sys.executable, script], step)

    assert result.returncode == 2 and library.returncode != 0
    assert f"`python {RUN_PY} launch {script}` uses all nodes" in result.stderr
    assert f"`gradwire launch {script} ...` uses all nodes" in library.stderr


def test_a_single_task_of_srun_is_a_job_of_its_own():
    step = {**STEP, "SLURM_JOBID": "7", "SLURM_NODELIST": "a", "SLURM_STEP_NUM_TASKS": "1"}
    code = "import gradwire.tensorflow as hvd; hvd.init(); print(hvd.size())"

    assert run([sys.executable, "-c", code], step).stdout == "1\n"


@pytest.mark.parametrize(
    "environ, is_rank",
    [
        (BATCH_SCRIPT, False),
        ({**BATCH_SCRIPT, "SLURM_STEP_ID": "4294967290"}, False),  # The shell of salloc.
        ({**STEP, "SLURM_STEP_NUM_TASKS": "1"}, False),
        (STEP, True),
        ({**BATCH_SCRIPT, "SLURM_PROCID": "3"}, True),
        ({**BATCH_SCRIPT, "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "4"}, True),
    ],
)
def test_only_a_step_of_several_tasks_must_agree_with_mpi(environ, is_rank):
    assert (find_placement(environ) is not None) == is_rank
    check_size(4 if is_rank else 2, environ)
    if is_rank:
        with pytest.raises(UsageError):
            check_size(1, environ)
