"""The real job's step under each of the kernels, beside PyTorch's, with one core for each rank.

Run as `-m gradwire.benchmarks.real_jobs [MODEL ...]`.
"""

import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Callable, Dict, List, Sequence

from gradwire.benchmarks import pytorch_peer
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.benchmarks.harness import GRADWIRE, step_of_short_job
from gradwire.cc_ops import kernel_choice
from gradwire.errors import UsageError

MODELS = ("unet", "allcnn", "flow", "ncf")
ROUNDS = 3
PYTORCH, TWO_ALONE, TWO_TOP_K = "PyTorch, 1 rank", "two lone jobs at once", "2 ranks, topk"
STOCK, ONEDNN, AVX2, BF16 = "stock", "onednn", "onednn held to AVX2", "onednn, bf16"

Seconds = Dict[str, float]


def _on_cores(model: str, cores: Sequence[int], *flags: str, held: bool = False) -> float:
    limits = ["env", "ONEDNN_MAX_CPU_ISA=AVX2"] * held
    limits += ["taskset", "--cpu-list", ",".join(map(str, cores))]
    command = [*limits, *GRADWIRE, "--np", str(len(cores))]
    return step_of_short_job(command, model, *flags)


def _two_alone(cores: Sequence[int]) -> float:
    with ThreadPoolExecutor(2) as pool:
        return max(pool.map(lambda core: _on_cores("unet", [core]), cores))


def _contenders(model: str) -> Dict[str, Callable[[], float]]:
    cores = sorted(os.sched_getaffinity(0))[:2]
    alone = partial(_on_cores, model, cores[:1])
    found: Dict[str, Callable[[], float]] = {STOCK: partial(alone, "--kernels", "stock")}
    found[ONEDNN] = alone
    if "AVX-512" in kernel_choice.describe_kernels() and model != "ncf":
        found[AVX2] = partial(alone, held=True)
    if model != "unet":
        return found
    return {
        **found,
        BF16: partial(alone, "--precision", "bf16"),
        PYTORCH: lambda: pytorch_peer.step_seconds(["alone"], None, 1).get("alone", 0),
        TWO_ALONE: partial(_two_alone, cores),
        TWO_TOP_K: partial(_on_cores, model, cores, "--compressor", "topk"),
    }


def _measure(model: str) -> Seconds:
    contenders = _contenders(model)
    rounds: List[Seconds] = []
    for _ in range(ROUNDS):
        rounds.append({name: run() for name, run in contenders.items()})
        figures = ", ".join(f"{name} {1000 * each:.1f}" for name, each in rounds[-1].items())
        print(f"{model}, ms: {figures}", flush=True)
    medians = {name: statistics.median(each[name] for each in rounds) for name in contenders}
    return {name: seconds for name, seconds in medians.items() if seconds}


def _print_targets(model: str, seconds: Seconds) -> None:
    costs = [(ONEDNN, PYTORCH, 0.9), (TWO_TOP_K, PYTORCH, 1.05), (TWO_TOP_K, TWO_ALONE, 1.1)]
    for one, other, most in costs:
        if other in seconds:
            cost = seconds[one] / seconds[other]
            claim = f"{model}: {one} takes at most {most}x {other}"
            print_target(claim, f"{cost:.2f}x", cost <= most)
    gains = {ONEDNN: 1.4, AVX2: 1.4} if model in ("allcnn", "flow") else {}
    for name, least in {**gains, **({BF16: 2.2} if kernel_choice.has_bfloat16() else {})}.items():
        if name in seconds:
            gain = seconds[STOCK] / seconds[name]
            print_target(f"{model}: {name} is {least}x as fast", f"{gain:.2f}x", gain >= least)


def main(models: Sequence[str]) -> None:
    for model in set(models) - set(MODELS):
        raise UsageError(f"This benchmark has no {model!r}. Choose from {', '.join(MODELS)}.")
    found = {model: _measure(model) for model in models or MODELS}
    print_table(
        f"The job's step, as the median of {ROUNDS} jobs. "
        f"Kernels: {kernel_choice.describe_kernels()}",
        ["", "ms", "as fast as stock"],
        [
            [f"{model}, {name}", f"{1000 * each:.1f}", f"{seconds[STOCK] / each:.2f}x"]
            for model, seconds in found.items()
            for name, each in seconds.items()
        ],
    )
    for model, seconds in found.items():
        _print_targets(model, seconds)


if __name__ == "__main__":
    main(sys.argv[1:])
