"""`python -m node_shell STARTER HOST WORD ...` does what ssh would, by a scheduler's own means.

Sites may forbid ssh between nodes, and what it starts escapes the job's limits and accounting.
"""

import sys

del sys.path[0]  # The working folder, where a user's file could shadow a standard module.

import os  # noqa: E402
import re  # noqa: E402
import subprocess  # noqa: E402
from typing import Dict  # noqa: E402

# srun would take these for the shape of the step, which is to have all that the job has on a node.
_STEP_SHAPE = re.compile(r"SRUN_.*|SLURM_(?!(JOB_ID|CONF|CONF_SERVER|WORKING_CLUSTER)$).*")


def _show(*what: str) -> str:
    return subprocess.check_output(["scontrol", "--details", "-o", "show", *what], text=True)


def _slurm_devices(job: str) -> Dict[str, str]:
    """The devices that a job has on each of its nodes, as `srun --gres` takes them."""
    # The number of an array's last task also stands for the whole array.
    record = next(one for one in _show("job", job).splitlines() if one.startswith(f"JobId={job} "))
    return {
        node: ",".join(re.findall(r"(\w[\w.:-]*)\(IDX:", gres)) or "none"
        for nodes, gres in re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=\S+ GRES=(\S*)", record)
        for node in _show("hostnames", nodes).split()
    }


def main(starter: str, host: str, *words: str) -> None:
    script = " ".join(words)
    environ = dict(os.environ)
    if starter == "srun":
        environ = {name: value for name, value in environ.items() if not _STEP_SHAPE.match(name)}
        environ["SLURM_OVERLAP"] = "1"  # Not a flag, which Slurm knows only from 20.11 on.
        one_task = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", "--cpu-bind=none", "--mem=0"]
        # A step would inherit `--gpus`, which is for all nodes, or one task's `--gpus-per-task`.
        if any(re.match("SLURM_.*GPU", name) for name in os.environ):
            devices = _slurm_devices(environ["SLURM_JOB_ID"])
            one_task.append(f"--gres={devices.pop(host)}")
            if devices:  # Or Slurm refuses more GPUs than another node has.
                one_task.append(f"--exclude={','.join(devices)}")
        quietly = ["--mpi=none", "--input=none", "--quiet", "--export=ALL", "--job-name=gradwire"]
        command = [starter, *one_task, *quietly, "/bin/sh", "-c", script]
    elif starter == "pbs_tmrsh":
        command = [starter, host, "/bin/sh", "-c", script]  # It uses no shell of its own.
    else:
        command = [starter, host, script]
    os.execvpe(starter, command, environ)


if __name__ == "__main__":
    main(*sys.argv[1:])
