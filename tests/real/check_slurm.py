"""`python run.py test tests/real/check_slurm.py`, as root. Neither node has an ssh server."""

import os
import pty
import re
import shlex
import signal

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.launcher.jobs import LEAVING_JOB
from tests.processes import wait_until
from tests.real.slurm_cluster import slurm_cluster

GRADWIRE = ("python3", "run.py")
STEPS = 150
TRAINING = ("examples/train.sbatch", "--model", "unet", "--compressor", "topk", "--steps", STEPS)

TASK_OF_AN_ARRAY = """
import os, time
print("task", os.environ["SLURM_ARRAY_TASK_ID"])
if os.environ["SLURM_ARRAY_TASK_ID"] == "1" and "SLURM_RESTART_COUNT" not in os.environ:
    time.sleep(100)
"""


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as made:
        yield made


def weights(folder):
    reader = tf.train.load_checkpoint(str(folder / f"model.ckpt-{STEPS}"))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def await_text(log, pattern):
    wait_until(lambda: log.exists() and re.search(pattern, log.read_text()), 240)


def ranks_by_host(text):
    return {host: int(ranks) for host, ranks in re.findall(r"host +(host\d): (\d+) rank", text)}


def test_a_job_that_is_requeued_twice_ends_on_the_weights_of_an_undisturbed_one(cluster, tmp_path):
    log, sent = tmp_path / "whole.log", cluster.hosts.counters(1).sent
    job = cluster.submit(log, *TRAINING, "--model-dir", tmp_path / "whole")
    assert cluster.await_end(job)["JobState"] == "COMPLETED", log.read_text()
    assert log.read_text().startswith(f"gradwire: 2 rank(s) on 2 host(s) of Slurm job {job}.")
    assert cluster.hosts.counters(1).sent - sent > STEPS * 10_000

    log = tmp_path / "cut.log"
    job = cluster.submit(log, *TRAINING, "--model-dir", tmp_path / "cut")
    await_text(log, r"step \d+/")
    cluster.run("scancel", "--batch", "--signal=USR1", job)  # The warning of the time limit.
    await_text(log, r"(?s)is saved.*step \d+/")
    cluster.run("scontrol", "requeue", job)  # As on preemption.
    ended = cluster.await_end(job)

    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "2"), log.read_text()
    first, second = map(int, re.findall(r"step (\d+) is saved", log.read_text()))
    assert 0 < first < second < STEPS
    np.testing.assert_equal(weights(tmp_path / "cut"), weights(tmp_path / "whole"))


def test_the_ranks_save_when_the_time_limit_passes(cluster, tmp_path):
    command = ["exec", *GRADWIRE, "launch", LEAVING_JOB, tmp_path, "save=3"]
    script = " ".join(shlex.quote(str(word)) for word in command)
    job = cluster.submit(tmp_path / "log", "-N2", "--time=1", "--wrap", script)

    assert cluster.await_end(job)["JobState"] == "TIMEOUT"
    assert "step 7 is saved" in (tmp_path / "log").read_text()


def test_a_signal_to_the_steps_alone_saves_too(cluster, tmp_path):
    log = tmp_path / "log"
    job = cluster.submit(log, "-N2", TRAINING[0], "launch", LEAVING_JOB, tmp_path, "save=3")
    await_text(log, "start")
    cluster.run("scancel", "--signal=TERM", job)

    assert cluster.await_end(job)["ExitCode"].startswith("143"), log.read_text()
    assert "step 7 is saved" in log.read_text()


@pytest.mark.parametrize(
    "shape, flags, expected",
    [
        ("-N2 -n3", "", {"host0": 2, "host1": 1}),
        ("-N2 --exclusive", "", {"host0": 1, "host1": 1}),
        ("-N2 --ntasks-per-node=2 -c2", "--np 2", {"host0": 1, "host1": 1}),
    ],
)
def test_salloc(cluster, shape, flags, expected):
    # From the second node, which is not the job's first.
    result = cluster.run("salloc", *shape.split(), *GRADWIRE, "doctor", *flags.split(), host=1)
    assert result.returncode == 0, result.stderr
    assert sorted(ranks_by_host(result.stdout).values()) == sorted(expected.values())


def test_a_task_of_an_array_is_requeued_alone_and_known_on_both_nodes(cluster, tmp_path):
    (tmp_path / "task.py").write_text(TASK_OF_AN_ARRAY)
    script = (TRAINING[0], "launch", tmp_path / "task.py")
    job = cluster.submit(tmp_path / "%a.log", "--array=0-1", *script)
    cluster.await_end(f"{job}_0")
    await_text(tmp_path / "1.log", "(?s)task 1.*task 1")
    cluster.run("scancel", "--batch", "--signal=USR1", f"{job}_1")
    await_text(tmp_path / "1.log", "(?s)(task 1.*){4}")

    assert cluster.await_end(f"{job}_1")["Restarts"] == "1"
    assert (tmp_path / "0.log").read_text().count("task 0") == 2


def test_a_sites_own_way_of_launching_does_not_clash(cluster, tmp_path):
    (tmp_path / "site.conf").write_text("plm_rsh_agent = ssh : rsh\n")
    (tmp_path / "name.py").write_text("import socket; print(socket.gethostname())")
    site = ("plm=slurm", "ras=slurm", f"mca_base_param_files={tmp_path}/site.conf")
    command = ("salloc", "-N2", *GRADWIRE, "launch", tmp_path / "name.py")
    result = cluster.run("env", *(f"OMPI_MCA_{each}" for each in site), *command)

    assert sorted(result.stdout.split()) == ["host0", "host1"], result.stderr


def test_salloc_on_a_host_that_is_not_in_the_allocation(cluster):
    result = cluster.run("salloc", "-n2", "--nodelist=host1", "-N1", *GRADWIRE, "doctor")
    assert result.returncode == 0, result.stderr
    assert "right on 2 rank(s)" in result.stdout


def test_srun_without_pmix_is_refused_with_the_command_that_works(cluster):
    result = cluster.run("srun", "-N2", *GRADWIRE, "doctor")
    assert result.returncode == 2 and "MPI_Init" not in result.stderr
    assert "`python run.py doctor` uses all nodes" in result.stderr


def test_srun_with_pmix(cluster):
    result = cluster.run("srun", "-N2", "--mpi=pmix", *GRADWIRE, "doctor")
    assert ranks_by_host(result.stdout) == {"host0": 1, "host1": 1}, result.stderr


def test_a_single_task_of_srun_starts_its_own_ranks_or_runs_alone(cluster):
    result = cluster.run("srun", "-n1", *GRADWIRE, "doctor")
    assert "right on 2 rank(s)" in result.stdout, result.stderr
    code = "import gradwire.tensorflow as hvd; hvd.init(); print(hvd.size())"
    assert cluster.run("srun", "-n1", "python", "-c", code).stdout == "1\n"


def test_the_shell_of_srun_pty_starts_a_job_on_all_of_its_tasks(cluster, tmp_path):
    ours, theirs = pty.openpty()
    job = cluster.start("srun", "-N2", "--pty", "bash", "--norc", stdin=theirs, stdout=theirs)
    os.write(ours, f"{' '.join(GRADWIRE)} doctor > {tmp_path}/log 2>&1; exit\n".encode())
    job.wait(180)

    said = (tmp_path / "log").read_text()
    assert ranks_by_host(said) == {"host0": 1, "host1": 1}, said


@pytest.mark.parametrize(
    "flags, gpus",
    [
        ("--gpus=5", ["0,1", "0,1,2"]),
        ("--gpus=4", ["0,1"] * 2),
        ("--gpus-per-task=1 --ntasks-per-node=2", ["0,1"] * 4),
        ("--gpus-per-node=2 --cpus-per-gpu=2", ["0,1"] * 2),
        ("--gres=gpu:1", ["0"] * 2),
    ],
)
def test_every_rank_sees_all_of_its_nodes_gpus(flags, gpus, cluster, tmp_path):
    (tmp_path / "gpus.py").write_text("import os; print('sees', os.getenv('CUDA_VISIBLE_DEVICES'))")
    script = shlex.quote(str(tmp_path / "gpus.py"))
    command = " ".join([*GRADWIRE, "launch", script])
    job = cluster.submit(tmp_path / "log", "-N2", *flags.split(), "--wrap", command)
    state, log = cluster.await_end(job)["JobState"], (tmp_path / "log").read_text()

    assert state == "COMPLETED" and sorted(re.findall(r"sees (\S+)", log)) == gpus, log


def test_a_job_outlives_a_node_of_its_allocation(cluster, tmp_path):
    """It comes last, since the node stays down."""
    log, waves = tmp_path / "log", ("--model", "examples/waves.py:Waves", "--steps", 20_000)
    flags = (*waves, "--compressor", "topk", "--min-hosts", 1, "--model-dir", tmp_path / "job")
    job = cluster.submit(log, TRAINING[0], *flags)
    wait_until((tmp_path / "job" / "model.ckpt-400.ranks.json").exists, 120)
    cluster.hosts.set_connected(1, False)
    for process in cluster.hosts.processes(1):
        os.kill(process, signal.SIGKILL)
    await_text(log, r"1 rank\(s\) on host0")
    cluster.run("scontrol", "update", "nodename=host1", "state=down", "reason=lost")
    await_text(log, "Results")

    assert re.search(r"Steps +20,000\n.*Interruptions +1,", log.read_text(), re.DOTALL)
    assert cluster.describe(job)["Restarts"] == "0"
