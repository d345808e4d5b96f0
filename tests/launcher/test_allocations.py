"""Schedulers' variables and Open MPI's files. tests/real/check_slurm.py runs a real Slurm."""

import os
import subprocess
import sys

import pytest

from gradwire.errors import UsageError
from gradwire.files import gradwire_home
from gradwire.jobs.doctor import describe_transport
from gradwire.launcher.allocation import find_allocation
from gradwire.launcher.namespaces import NamespacesUnavailableError, linked_hosts
from gradwire.runtime import open_mpi
from gradwire.runtime.placement import find_placement
from tests.ranks import RUN_PY, run_cli

# As Slurm 22.05 sets them.
BATCH = {
    "SLURM_JOB_ID": "7",
    "SLURM_PROCID": "0",
    "SLURM_JOB_NODELIST": "gpu[09-10],big",
    "SLURM_TASKS_PER_NODE": "2(x2),1",
    "SLURM_NTASKS": "5",
}
ONE_TASK = {"SLURM_STEP_NODELIST": "big", "SLURM_STEP_TASKS_PER_NODE": "1"}
STEP = {**BATCH, **ONE_TASK, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}
SHELL = {
    **STEP,
    "SLURM_PTY_PORT": "4",
    "SLURM_STEP_TASKS_PER_NODE": "4",
    "SLURM_STEP_NUM_TASKS": "4",
}
NODES = (("gpu09", 2), ("gpu10", 2), ("big", 1))


@pytest.mark.parametrize(
    "environ, hosts",
    [
        ({}, None),
        (BATCH, NODES),
        ({**STEP, "SLURM_STEP_ID": "4294967290"}, NODES),
        (
            {**BATCH, "SLURM_NTASKS": None, "SLURM_NTASKS_PER_CORE": "1"},
            (("gpu09", 1), ("gpu10", 1), ("big", 1)),
        ),
        ({**BATCH, "SLURM_JOB_NODELIST": "big", "SLURM_TASKS_PER_NODE": "1"}, None),
        (STEP, None),
        (SHELL, (("big", 4),)),
    ],
)
def test_slurms_nodes_and_tasks(environ, hosts):
    environ = {name: value for name, value in environ.items() if value}
    found = find_allocation(environ)

    assert find_placement(environ) is None
    assert (found and found.hosts) == hosts


def test_lists_that_disagree_are_refused():
    with pytest.raises(UsageError, match="names 3 node.* is for 2"):
        find_allocation({**BATCH, "SLURM_TASKS_PER_NODE": "2(x2)"})


@pytest.mark.parametrize(
    "ranks, slots",
    [(1, [1, 1, 1]), (3, [1, 1, 1]), (5, [2, 2, 1]), (6, [3, 2, 1]), (11, [4, 4, 3])],
)
def test_np_is_dealt_out_to_all_nodes(ranks, slots):
    assert [host.slots for host in find_allocation(BATCH).hosts_for(ranks)] == slots


@pytest.mark.parametrize(
    "variable, starter",
    [
        ("PBS_NODEFILE", "pbs_tmrsh"),
        ("LSB_DJOB_HOSTFILE", "blaunch"),
        ("OMPI_MCA_orte_default_hostfile", None),
    ],
)
def test_host_files_of_schedulers(variable, starter, tmp_path):
    (tmp_path / "nodes").write_text("a\na\nb\n")
    assert find_allocation({variable: str(tmp_path / "nodes")})[1:] == (
        (("a", 2), ("b", 1)),
        starter,
    )


def with_file(home, text):
    (home / ".openmpi").mkdir()
    (home / ".openmpi" / "mca-params.conf").write_text(text)
    return {"HOME": str(home), "GRADWIRE_HOME": str(gradwire_home())}


# What `doctor` reports, without the seconds that its import of TensorFlow takes.
TRANSPORTS = """
from mpi4py import MPI
from gradwire.runtime.open_mpi import transports_in_use
assert MPI.COMM_WORLD.allreduce(1) == 2
print(*transports_in_use())
"""


@pytest.mark.parametrize(
    "text, env, transport",
    [
        ("oob_tcp_if_exclude = docker0\nbtl_tcp_if_exclude=docker0\n", {}, "shared memory"),
        ("# ours\nbtl = self,tcp\nbtl_tcp_if_include = 127.0.0.0/8\n", {}, "TCP"),
        ("btl = ^vader,sm,smcuda,openib,uct\n", {}, "TCP"),
        ("pml = ob1\n", {"OMPI_MCA_pml": "ucx", "UCX_TLS": "self,posix"}, "UCX"),
    ],
)
def test_a_sites_settings_win(text, env, transport, tmp_path):
    (tmp_path / "transports.py").write_text(TRANSPORTS)
    # On hosts of its own, since a site's settings may have MPI listen on every interface.
    try:
        with linked_hosts(2) as hosts:
            command = hosts.command(0, sys.executable, RUN_PY, "launch", tmp_path / "transports.py")
            environ = {**os.environ, **with_file(tmp_path, text), **env}
            result = subprocess.run(
                command, env=environ, capture_output=True, text=True, timeout=120
            )
    except NamespacesUnavailableError as error:
        pytest.skip(str(error))

    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"{transport}\n" * 2


def test_open_mpi_explains_a_sites_setting_that_cannot_work(tmp_path):
    (tmp_path / "job.py").write_text("from mpi4py import MPI")
    result = run_cli("launch", tmp_path / "job.py", env=with_file(tmp_path, "btl = self,sm\n"))

    assert result.returncode == 1 and '"sm" BTL is no longer available' in result.stderr


def test_a_default_host_file_of_one_slot_counts_only_for_another_host(tmp_path):
    environ = {"OMPI_MCA_orte_default_hostfile": str(tmp_path / "hosts")}
    with pytest.raises(UsageError, match="OMPI_MCA_orte_default_hostfile: .*No such file"):
        find_allocation(environ)
    for name, counts in [("", False), ("localhost", False), ("192.0.2.7", True)]:
        (tmp_path / "hosts").write_text(name)
        assert bool(find_allocation(environ)) == counts


def test_the_default_host_file_may_name_only_this_host(tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=3\n")
    (tmp_path / "size.py").write_text("import os; print(os.environ['OMPI_COMM_WORLD_SIZE'])")
    env = {"OMPI_MCA_orte_default_hostfile": tmp_path / "hosts"}

    assert run_cli("launch", tmp_path / "size.py", env=env).stdout == "3\n" * 3
    assert run_cli("launch", "--hosts", "localhost", tmp_path / "size.py", env=env).stdout == "1\n"


def test_infiniband_that_is_up_and_unused_gets_a_warning(tmp_path):
    for name, layer, state in [
        ("mlx5_0", "InfiniBand", "4: ACTIVE"),
        ("mlx5_1", "InfiniBand", "1: DOWN"),
        ("mlx5_2", "Ethernet", "4: ACTIVE"),
    ]:
        port = tmp_path / name / "ports" / "1"
        port.mkdir(parents=True)
        (port / "link_layer").write_text(f"{layer}\n")
        (port / "state").write_text(f"{state}\n")
    devices = open_mpi.infiniband_devices(tmp_path)

    assert "InfiniBand (mlx5_0) is up" in describe_transport(["TCP"], devices, has_hosts=True)
    assert describe_transport(["UCX"], devices, has_hosts=True) == "UCX"
    assert describe_transport(["shared memory"], devices, has_hosts=False) == "shared memory"


# In the form of Slurm 22.05, for the last task of an array.
JOBS = """\
JobId=8 ArrayJobId=7 NodeList=other   Nodes=other CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0) MinCPUsNode=1
JobId=7 ArrayJobId=7 NumNodes=3 JOB_GRES=gpu:7   Nodes=gpu[09-10] CPU_IDs=0 Mem=0 \
GRES=gpu:2(IDX:0,2)   Nodes=big CPU_IDs=0-1,4 Mem=9 GRES=gpu:v100:3(IDX:0-2) MinCPUsNode=1
"""
SCONTROL = f"""
case "$4 $5" in
  "job 7") printf '{JOBS}' ;;
  "hostnames gpu[09-10]") printf 'gpu09\\ngpu10\\n' ;;
  hostnames*) echo "$5" ;;
esac
"""


@pytest.mark.parametrize(
    "variables, node, flags",
    [
        ({"SLURM_GPUS": "7"}, "big", ["--gres=gpu:v100:3", "--exclude=gpu09,gpu10"]),
        ({"SLURM_GPUS_PER_TASK": "1"}, "gpu10", ["--gres=gpu:2", "--exclude=gpu09,big"]),
        ({}, "big", []),
    ],
)
def test_a_step_asks_for_its_own_nodes_gpus(variables, node, flags, tmp_path):
    for name, script in {"scontrol": SCONTROL, "srun": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environ = {"PYTHONPATH": os.environ["PYTHONPATH"], "PATH": str(tmp_path), **BATCH, **variables}
    command = [sys.executable, "-m", "node_shell", "srun", node, "true"]
    words = subprocess.check_output(command, env=environ, text=True).split()

    assert [word for word in words if word.startswith(("--gres", "--exclude"))] == flags
