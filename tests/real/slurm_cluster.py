"""A real Slurm of two nodes, which are network namespaces. It needs root, slurm-wlm and munge."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from gradwire.launcher.namespaces import linked_hosts
from gradwire.stack.choice import own_stack
from tests.processes import wait_until
from tests.ranks import CHECKOUT, finish

SETTINGS = """
ClusterName=check
SlurmctldHost=host0
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
TmpFS={folder}/spool-%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=host0 CPUs=4 RealMemory=1000 Gres=gpu:2
NodeName=host1 CPUs=4 RealMemory=1000 Gres=gpu:3
PartitionName=all Nodes=ALL Default=YES
"""


# Links to /dev/null stand in for the devices.
GPUS = """
NodeName=host0 Name=gpu File={folder}/gpu[0-1]
NodeName=host1 Name=gpu File={folder}/gpu[0-2]
"""


class Cluster:
    def __init__(self, hosts, folder):
        self.hosts, self.folder = hosts, folder
        # As on a login node: nothing of this test's own job, and a python3 that has the stack.
        self.environ = {**own_stack().environment(), "SLURM_CONF": str(folder / "slurm.conf")}
        self.environ["PATH"] += ":/usr/sbin"

    def start(self, *words, host=0, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = self.hosts.command(host, *words, cwd=CHECKOUT)
        return subprocess.Popen(command, env=self.environ, text=True, **{**pipes, **options})

    def run(self, *words, **options):
        return finish(self.start(*words, **options))

    def submit(self, log, *words):
        result = self.run("sbatch", "--parsable", f"--output={log}", *words)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def describe(self, job):
        words = self.run("scontrol", "show", "job", job).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def await_end(self, job, seconds=600):
        ended = ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED")
        wait_until(lambda: self.describe(job)["JobState"] in ended, seconds, pause=1)
        return self.describe(job)


@contextlib.contextmanager
def slurm_cluster():
    has_slurm = shutil.which("slurmd", path="/usr/sbin:" + os.environ["PATH"])
    assert has_slurm and os.geteuid() == 0, "Run this as root, after `apt install slurm-wlm`."
    with tempfile.TemporaryDirectory() as name, linked_hosts(2) as hosts:
        folder = Path(name)
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        (folder / "gres.conf").write_text(GPUS.format(folder=folder))
        for number in range(3):
            (folder / f"gpu{number}").symlink_to(os.devnull)
        (folder / "munge.key").write_bytes(os.urandom(128))
        cluster = Cluster(hosts, folder)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        files = [f"--{part}-file={folder}/munge.{part}" for part in ("key", "pid", "log", "seed")]
        cluster.start("munged", "-F", "--force", f"--socket={folder}/munge.socket", *files, **quiet)
        wait_until((folder / "munge.socket").exists)
        cluster.start("slurmctld", "-D", **quiet)
        for host, node in enumerate(hosts.names):
            cluster.start("slurmd", "-D", "-N", node, host=host, **quiet)
        wait_until(lambda: cluster.run("sinfo", "-h", "-o%D %t").stdout == "2 idle\n", 60, pause=1)
        yield cluster
