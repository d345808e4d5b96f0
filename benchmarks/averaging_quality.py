"""Trains one MNIST network under each of KungFu's optimizers, and tests the ranks' mean model.

Run on all ranks as `-m gradwire.benchmarks.averaging_quality DATA [STRATEGY ...]`.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, Sequence

from gradwire import kungfu
from gradwire.benchmarks.mnist_quality import BATCH_SIZE, LEARNING_RATE, Outcome, fit
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.compression import Allgather, ResidualMemory, TopKCompressor
from gradwire.models.choices import require_choice
from gradwire.pipelines.io.mnist import read_digits

STEPS = 600
LEAST_ACCURACY = 97.0

STRATEGIES: Dict[str, Callable[[Any], Any]] = {
    "sgd": kungfu.SynchronousSGDOptimizer,
    "model-averaging": kungfu.SyncModelAveragingSGDOptimizer,
    "averaging": kungfu.SynchronousAveragingOptimizer,
    "pair": kungfu.PairAveragingOptimizer,
    "adaptive-interval": partial(kungfu.AdaptiveSGDOptimizer, interval=10),
    "adaptive-change": partial(kungfu.AdaptiveSGDOptimizer, change_step=STEPS // 2),
    "noise-scale": partial(kungfu.MonitorGradientNoiseScaleOptimizer, device_batch_size=BATCH_SIZE),
    "variance": partial(kungfu.MonitorGradientVarianceOptimizer, verbose=False),
    "every-8": partial(kungfu.SyncModelAveragingSGDOptimizer, every=8),
    "every-8-topk-5%": partial(
        kungfu.SyncModelAveragingSGDOptimizer,
        every=8,
        grace=Allgather(TopKCompressor(0.05), ResidualMemory()),
    ),
}


def report(outcomes: Dict[str, Outcome], ranks: int) -> None:
    print_table(
        f"MNIST on {ranks} ranks: {STEPS} steps of {BATCH_SIZE} images each, Adam with a rate that "
        f"falls linearly from {LEARNING_RATE} to 0",
        ["", "accuracy %", "bytes a step", "seconds"],
        [
            [name, f"{each.accuracy:.2f}", f"{each.payload_bytes:,.0f}", f"{each.seconds:.0f}"]
            for name, each in outcomes.items()
        ],
    )
    worst = min(outcomes, key=lambda name: outcomes[name].accuracy)
    print_target(
        f"each mean model reaches {LEAST_ACCURACY:g}%",
        f"the lowest is {worst}, with {outcomes[worst].accuracy:.2f}%",
        outcomes[worst].accuracy >= LEAST_ACCURACY,
    )


def main(folder: Path, wanted: Sequence[str] = ()) -> None:
    for name in wanted:
        require_choice("strategy", name, STRATEGIES)
    training, test = read_digits(folder, "train"), read_digits(folder, "t10k")
    is_first, outcomes = kungfu.current_rank() == 0, {}
    for name in wanted or STRATEGIES:
        outcomes[name] = fit(STRATEGIES[name], LEARNING_RATE, training, test, STEPS)
        if is_first:
            print(f"{name}: {outcomes[name].accuracy:.2f}%", file=sys.stderr, flush=True)
    if is_first:
        report(outcomes, kungfu.current_cluster_size())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
