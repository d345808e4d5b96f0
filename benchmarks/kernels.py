"""The real job's step under each of the kernels, beside PyTorch's, with one core for each rank."""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Dict, List, Sequence

from benchmarks import pytorch_peer
from benchmarks.harness import GRADWIRE, UNET, print_table, spread, train
from gradwire.cc_ops.kernel_choice import describe_kernels

_TURNS = 3
_NO_PICTURES = ("--set", "inversion_images=0", "report_samples=0")
# About four seconds of steps, and as little as possible to evaluate after them.
_JOBS = {
    "unet": (*UNET, "--steps", "80"),
    "allcnn": ("--model", "allcnn", "--steps", "80"),
    "flow": ("--model", "flow", "--steps", "150", *_NO_PICTURES),
}


def _step_seconds(model: str, cores: Sequence[int], *flags: str) -> float:
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))]
    result = train(*pinned, *GRADWIRE, "--np", len(cores), *_JOBS[model], *flags)
    return float(result["step_seconds"])


def _take_turn(model: str) -> Dict[str, float]:
    cores = sorted(os.sched_getaffinity(0))[:2]
    seconds = {
        "stock": _step_seconds(model, cores[:1], "--kernels", "stock"),
        "onednn": _step_seconds(model, cores[:1]),
    }
    if model == "unet":
        seconds.update(pytorch_peer.step_seconds(None))
        with ThreadPoolExecutor(2) as pool:
            apart = pool.map(lambda core: _step_seconds(model, [core]), cores)
            seconds["two jobs at once"] = max(apart)
        seconds["two ranks, topk"] = _step_seconds(model, cores, "--compressor", "topk")
    return seconds


def main() -> None:
    pytorch_peer.install()
    rows: List[List[str]] = []
    for model in _JOBS:
        turns = [_take_turn(model) for _ in range(_TURNS)]
        for name in turns[0]:
            milliseconds = [1000 * turn[name] for turn in turns]
            rows.append([f"{model}, {name}", spread(milliseconds, statistics.median, 0)])
    print_table(f"The job's step. Kernels: {describe_kernels()}", ["", "ms"], rows)
