"""Real jobs on two hosts without a shared disk, over links with a round trip."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Dict, List, Sequence

from benchmarks import pytorch_peer, turns
from benchmarks.harness import GRADWIRE, UNET, UPDATES, print_table, spread, train
from gradwire.launcher.namespaces import linked_hosts

_WHOLE_TURNS = 3
_FAR = ("--link", 10, "--link-delay", 100)
_TOPK = ("--compressor", "topk")
_SHORT = {
    "unet": (*UNET, "--steps", 300, "--checkpoint-every", 300),
    "ncf": ("--model", "ncf", "--steps", 2500, "--checkpoint-every", 2500),
}
_CONTENDERS: Dict[str, Dict[str, Sequence[object]]] = {
    "unet": {
        "updates, 10 Mb/s and 100 ms": (*UPDATES, *_FAR),
        "topk, shared memory": _TOPK,
        "topk, 100 Mb/s": (*_TOPK, "--link", 100, "--link-delay", 0),
        "topk, 100 Mb/s and 20 ms": (*_TOPK, "--link", 100, "--link-delay", 20),
    },
    "ncf": {"updates, 10 Mb/s and 100 ms": (*UPDATES, *_FAR)},
}
_LONE = "two lone jobs at once"
_OUTAGE_SECONDS = 10


def _steps() -> None:
    rows = []
    for model, short in _SHORT.items():
        cores = sorted(os.sched_getaffinity(0))[:2]
        lone = [("taskset", "--cpu-list", core, *GRADWIRE, "--np", 1, *short) for core in cores]
        jobs = {name: [(*GRADWIRE, *short, *flags)] for name, flags in _CONTENDERS[model].items()}
        seconds = turns.step_seconds({_LONE: lone, **jobs})
        for name, step in seconds.items():
            rows.append([f"{model}, {name}", f"{1000 * step:.1f}", f"{step / seconds[_LONE]:.2f}"])
    print_table("The job's median step", ["", "ms", f"over {_LONE}"], rows)
    with linked_hosts(mbits=10, cores_each=1, delay_ms=100) as hosts:
        peers = pytorch_peer.step_seconds(["PowerSGD"], hosts).items()
    rows = [[name, f"{1000 * seconds:.0f}"] for name, seconds in peers]
    print_table("The U-Net's step at 10 Mb/s and 100 ms", ["", "ms"], rows)


def _whole_job() -> None:
    seconds: Dict[str, List[float]] = {"one host": [], "10 Mb/s and 100 ms": []}
    for _ in range(_WHOLE_TURNS):
        for times, link in zip(seconds.values(), ((), _FAR)):
            started = time.perf_counter()
            result = train(*GRADWIRE, "--model", "unet", *UPDATES, *link)
            times.append(time.perf_counter() - started)
    rows = [[name, spread(times, statistics.median, 0)] for name, times in seconds.items()]
    print_table("The default U-Net job with updates, from command to exit", ["", "seconds"], rows)
    print(f"It sends {result['bytes_per_step']:,.0f} bytes a step.")


def _on_eight_hosts(is_disturbed: bool) -> Dict[str, Any]:
    """The outage begins at the first checkpoint."""
    flags = ["--model", "mnist", "--steps", 100, "--checkpoint-every", 40, *UPDATES]
    flags += ["--set", "sync_delay=4"]
    with tempfile.TemporaryDirectory() as folder:
        made = linked_hosts(8, 10, delay_ms=0, separate=Path(folder))
        with made as hosts, ThreadPoolExecutor(1) as pool:
            hosts.set_delay(*((100, 20) if is_disturbed else (0, 0)))
            job = pool.submit(train, *hosts.gradwire("train"), *flags, folder=folder)
            while not (job.done() or any(Path(folder).glob("*.ranks.json"))):
                time.sleep(0.1)
            if is_disturbed:
                hosts.set_outage(True)
                time.sleep(_OUTAGE_SECONDS)
                hosts.set_outage(False)
            return job.result()


def main() -> None:
    pytorch_peer.install()
    _steps()
    _whole_job()
    calm, disturbed = (_on_eight_hosts(each)["weights_sha256"] for each in (False, True))
    print(
        f"On 8 hosts, with 100 ms, 20 ms of jitter and an outage of {_OUTAGE_SECONDS} s, the ranks "
        f"end on {'the same' if calm == disturbed else 'OTHER'} weights as without."
    )
