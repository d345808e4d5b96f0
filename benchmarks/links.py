"""A training step over rate-limited links, beside Horovod, the stock-op baseline and PyTorch."""

from typing import Dict, List

from matplotlib.figure import Figure

from benchmarks import pytorch_peer
from benchmarks.exchanges import ALONE, PEERS
from benchmarks.harness import UNET, UPDATES, print_table, save_chart, time_exchanges, train
from benchmarks.link_models import MODELS
from gradwire.launcher.namespaces import EmulatedHosts, linked_hosts

LINKS = {"100 Mb/s": 100, "1 Gb/s": 1000, "unlimited": None}
CONTENDERS = (*PEERS, "none", "topk@0.01", "auto")
_JOBS = {
    "gradwire topk": ("--compressor", "topk"),
    "gradwire updates": UPDATES,
}


def _row(hosts: EmulatedHosts, model: str) -> List[str]:
    figures = time_exchanges(hosts.gradwire("launch"), model, CONTENDERS)
    alone = figures[ALONE]["seconds"]
    multiples = [f"{figures[name]['seconds'] / alone:.2f}x" for name in CONTENDERS]
    return [f"{1000 * alone:.1f} ms", *multiples, figures["auto"]["reason"].partition(" by ")[0]]


def _whole_jobs(hosts: EmulatedHosts) -> Dict[str, float]:
    seconds = pytorch_peer.step_seconds(["dense", "fp16", "PowerSGD"], hosts)
    for name, flags in _JOBS.items():
        result = train(*hosts.gradwire("train"), *UNET, "--steps", 80, *flags)
        seconds[name] = result["step_seconds"]
    return seconds


def draw(jobs: Dict[str, Dict[str, float]]) -> Figure:
    """Takes the seconds by link and contender. Each panel has a scale of its own."""
    figure = Figure(figsize=(10, 2))
    for panel, (link, seconds) in zip(figure.subplots(1, len(jobs), sharey=True), jobs.items()):
        bars = panel.barh(list(seconds), [1000 * each for each in seconds.values()])
        panel.bar_label(bars, fmt="%.0f")
        panel.set(title=f"The whole U-Net job, {link}", xlabel="ms a step", xmargin=0.18)
    return figure


def main() -> None:
    pytorch_peer.install()
    rows, jobs = [], {}
    with linked_hosts(cores_each=1) as hosts:
        for link, mbits in LINKS.items():
            hosts.set_rate(mbits)
            rows += [[f"{model}, {link}", *_row(hosts, model)] for model in MODELS]
            jobs[link] = _whole_jobs(hosts)
    print_table("A step on two hosts", ["", ALONE, *CONTENDERS, ""], rows)
    save_chart(draw(jobs), "links.svg")
