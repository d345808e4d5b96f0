"""The mean model's accuracy on MNIST if each rank has its own digits, or all have the same."""

import statistics
from pathlib import Path
from typing import Sequence

from benchmarks.harness import GRADWIRE, UPDATES, spread, train

SEEDS, STEPS = (0, 1, 2), 2500
_EXCHANGES = {
    "dense": (),
    "0.01": (*UPDATES, "--ratio", 0.01),
    "0.01, not corrected": (*UPDATES, "--ratio", 0.01, "--set", "sync_correction=false"),
    "0.001": UPDATES,
}
_SITES = f"{Path(__file__).with_name('site_models.py')}:Sites"
# Each has its model, its ranks, and the exchanges that it tries.
_CASES = {
    "2 ranks, 5 digits each": (_SITES, 2, ("dense", "0.01")),
    "2 ranks, all digits": ("mnist", 2, ("0.01", "0.01, not corrected")),
    "5 ranks, 2 digits each": (_SITES, 5, ("dense", "0.01", "0.001")),
}


def _accuracy(data: str, model: str, ranks: int, flags: Sequence[object]) -> str:
    length = ("--steps", STEPS, "--checkpoint-every", STEPS)
    command = (*GRADWIRE, "--model", model, "--data", data, "--np", ranks, *length, *flags)
    scores = [100 * train(*command, "--seed", seed)["metrics"]["accuracy"] for seed in SEEDS]
    return spread(scores, statistics.mean, 2)


def main(data: str) -> None:
    print(f"Accuracy after {STEPS:,} steps: the mean and the range of {len(SEEDS)} seeds")
    for case, (model, ranks, names) in _CASES.items():
        for name in names:
            print(f"{case}, {name}: {_accuracy(data, model, ranks, _EXCHANGES[name])}", flush=True)
