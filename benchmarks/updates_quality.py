"""What MNIST learns on eight ranks under `--sync updates`, with dense training's settings.

Run on all ranks as `-m gradwire.benchmarks.updates_quality DATA`.
"""

import functools
import statistics
import sys
from pathlib import Path
from typing import Dict, List, Optional, Tuple

import gradwire.tensorflow as hvd
from gradwire.benchmarks.mnist_quality import BATCH_SIZE, LEARNING_RATE, Outcome, fit
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.compression import grace_from_params
from gradwire.pipelines.io.mnist import read_digits

SEEDS = (0, 1, 2)
# The steps, the ratio, and by how many points it may be below dense.
CASES = ((500, 0.01, 1.0), (2500, 0.001, 0.7))


def main(folder: Path) -> None:
    training, test = read_digits(folder, "train"), read_digits(folder, "t10k")
    hvd.init()
    hvd.use_kernels(is_built_in=True)
    found: Dict[Tuple[int, Optional[float]], List[Outcome]] = {}
    for steps, ratio in [(case[0], each) for case in CASES for each in (None, case[1])]:
        params = {"compressor": "topk+sign", "compress_ratio": ratio} if ratio else {}
        options = {
            "grace": grace_from_params(params),
            "exchange": "updates" if ratio else "gradients",
        }
        distribute = functools.partial(hvd.DistributedOptimizer, **options)
        runs = [fit(distribute, LEARNING_RATE, training, test, steps, seed) for seed in SEEDS]
        found[steps, ratio] = runs
        if hvd.rank() == 0:
            print(f"{steps} steps at {ratio or 1}: {[run.accuracy for run in runs]}", flush=True)
    if hvd.rank() > 0:
        return
    scores = {key: [run.accuracy for run in runs] for key, runs in found.items()}
    print_table(
        f"MNIST's test accuracy in %, from {len(SEEDS)} seeds, with {BATCH_SIZE} images on each of "
        f"{hvd.size()} ranks",
        ["", "steps", "mean", "least", "most", "bytes a step"],
        [
            [
                f"updates, topk+sign at {ratio}" if ratio else "dense",
                str(steps),
                *(f"{figure:.2f}" for figure in (statistics.mean(each), min(each), max(each))),
                f"{found[steps, ratio][0].payload_bytes:,.0f}",
            ]
            for (steps, ratio), each in scores.items()
        ],
    )
    for steps, ratio, allowed in CASES:
        gap = statistics.mean(scores[steps, None]) - statistics.mean(scores[steps, ratio])
        claim = f"at {ratio}, it is within {allowed} points after {steps:,} steps"
        print_target(claim, f"{gap:.2f}", gap <= allowed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
