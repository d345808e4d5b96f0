"""What a job loses when its ranks are killed, and when its hosts vanish and return.

The hosts are network namespaces with separate disks, at 1 Gb/s.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Sequence

from benchmarks.harness import GRADWIRE, UPDATES, print_table, run
from gradwire.checkpoints.store import Store
from gradwire.errors import GradwireError
from gradwire.launcher.namespaces import EmulatedHosts, linked_hosts
from gradwire.runtime.environment import without_defaults

_MBITS = 1000
_UNET = ("--model", "unet", "--compressor", "topk", "--steps", 10_000)
_KILL_SECONDS = 60
SMALL = ("--model", f"{Path(__file__).parents[1]}/examples/waves.py:Waves")
_RULES = {"topk": ("--compressor", "topk"), "updates": (*UPDATES, "--set", "sync_delay=4")}


class Job:
    """A training job whose folder is another on each host."""

    def __init__(self, hosts: EmulatedHosts, folder: Path, *flags: object, host: int = 0) -> None:
        self._hosts, self.disk = hosts, folder / hosts.names[host] / "job"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            hosts.gradwire("train", *flags, "--model-dir", folder / "job", host=host),
            env=without_defaults(os.environ),
            stdout=subprocess.DEVNULL,
            stderr=self._log,
        )

    @property
    def said(self) -> str:
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def runs(self) -> List[Dict[str, Any]]:
        path = self.disk / "runs.json"
        return json.loads(path.read_text())["runs"] if path.exists() else []

    def await_training(self, since: float, hosts: int) -> Dict[str, Any]:
        """The record of the run on so many hosts that takes its first step after that time."""

        def found() -> List[Dict[str, Any]]:
            later = [run for run in self.runs() if run.get("first_step_time", 0) > since]
            return [run for run in later if len(run["hosts"]) == hosts]

        self.wait_until(found)
        return found()[0]

    def wait_until(self, condition: Callable[[], object], seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline or not (self.is_running or condition()):
                raise GradwireError(f"{self.said}The job has ended or hangs.")
            time.sleep(0.02)

    def ranks(self) -> List[int]:
        found = []
        for host in range(len(self._hosts.names)):
            for process in self._hosts.processes(host):
                with contextlib.suppress(OSError):
                    if b"gradwire.jobs.__main__\0" in Path(f"/proc/{process}/cmdline").read_bytes():
                        found.append(process)
        return found

    def weights(self) -> List[str]:
        """Their digests, once the job has ended."""
        self.wait_until(lambda: not self.is_running, 3600)
        if self.process.returncode != 0:
            raise GradwireError(f"{self.said}The job has failed.")
        return list(json.loads((self.disk / "result.json").read_text())["weights_sha256"])


def send(processes: Sequence[int], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


@contextlib.contextmanager
def separate_hosts(count: int, cores_each: int = 0) -> Iterator[Any]:
    """Yields them, and the folder that is another on each."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with linked_hosts(count, _MBITS, [folder], cores_each=cores_each) as hosts:
            yield hosts, folder


def _killed_each_minute() -> None:
    rows, calm, choose = [], 0.0, random.Random(0).choice
    for name, pause in (("undisturbed", None), ("a rank killed each minute", _KILL_SECONDS)):
        with separate_hosts(2, cores_each=1) as (hosts, folder):
            job, kills = Job(hosts, folder, *_UNET, "--max-restarts", 100), 0
            started = job.await_training(0, 2)["first_step_time"]
            while job.is_running and _UNET[-1] not in Store(job.disk).steps():
                if pause and time.time() > started + pause * (kills + 1):
                    send([choose(job.ranks())], signal.SIGKILL)
                    kills += 1
                time.sleep(0.5)
            seconds, digest = time.time() - started, job.weights()[0][:12]
            lost = sum(run.get("interruption", {}).get("seconds") or 0 for run in job.runs())
        calm = calm or seconds
        share = f"{calm / seconds:.0%}"
        rows.append([name, f"{seconds:.0f}", share, str(kills), f"{lost:.0f}", digest])
    header = ["", "seconds", "throughput", "kills", "seconds lost, by runs.json", "weights"]
    print_table("10,000 steps of the U-Net on two hosts, from the first step", header, rows)


def _gathered(job: Job, folder: Path, lost: int) -> Path:
    """Copies the survivors' checkpoints onto one disk, while their job stands still."""
    copy = Path(tempfile.mkdtemp(dir=folder)) / "job"
    shutil.copytree(job.disk, copy, ignore=shutil.ignore_patterns("*.partial"))
    for other in folder.glob("host*/job/remote/*"):
        if other.parts[-4] not in (f"host{lost}", job.disk.parts[-2]):
            shutil.copytree(other, copy / "remote" / other.name)
    return copy


def _vanishing(rule: str, lost: int) -> List[str]:
    """Without the first host, the same command is run on the second."""
    flags = (*SMALL, *_RULES[rule], "--checkpoint-every", 10**6, "--min-hosts", 2)
    with separate_hosts(3) as (hosts, folder):
        job = Job(hosts, folder, *flags, "--steps", 10**6)
        job.wait_until(lambda: len(list(folder.glob("host2/job/remote/*/*.ranks.json"))) > 1)
        hosts.set_connected(lost, False)
        vanished = time.time()
        send(hosts.processes(lost), signal.SIGKILL)
        if lost == 0:
            job = Job(hosts, folder, *flags, "--steps", 10**6, host=1)
        time.sleep(1)
        copy = _gathered(job, folder, lost)
        survivors = job.await_training(vanished, 2)
        gap = survivors["first_step_time"] - vanished

        hosts.set_connected(lost, True)
        returned = time.time()
        grown = job.await_training(returned, 3)
        step, ours = grown["interruption"]["step"], Store(job.disk)
        digests = ours.read_manifest(step).part_digests

        send(hosts.processes(2), signal.SIGTERM)
        last = job.await_training(time.time(), 2)
        reached = job.runs()[-2]["steps"][1]
        job.process.terminate()
        job.process.wait()
        same_hosts = ("--hosts", "localhost:2", "--min-hosts", 1, "--model-dir", copy)
        run(*GRADWIRE, *SMALL, *_RULES[rule], *same_hosts, "--steps", step)
        is_same = Store(copy).read_manifest(step).part_digests == digests
    return [
        f"{rule}, host{lost}",
        f"{gap:.1f}",
        "the same" if is_same else "OTHER",
        f"{grown['first_step_time'] - returned:.1f}",
        str(reached - last["interruption"]["step"]),
    ]


def main() -> None:
    rows = [_vanishing(rule, lost) for rule in _RULES for lost in (2, 0)]
    header = ["", "s to go on", "as if resized", "s to take it in", "steps lost to a notice"]
    print_table("One of three hosts vanishes, and returns", header, rows)
    _killed_each_minute()
