"""The tuner's choice, against the best that trying every split finds.

The fastest of many noisy runs is partly luck. So the three fastest and the choice run again.
"""

import functools
import statistics
import sys
from pathlib import Path
from typing import Dict, List

import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.collectives import roles
from gradwire.compression import grace_from_params
from gradwire.pipelines import Pipeline
from gradwire.pipelines.layout import Split
from gradwire.tune import tune
from gradwire.tune.costs import all_splits
from gradwire.tune.search import workload_of
from gradwire.tune.trials import Workload, run_trial

SIZE, BATCH_SIZE = 224, 8
ROUNDS, FINAL_ROUNDS, FINALISTS, TRIAL_SECONDS = 2, 7, 3, 1.0

# The side that the images are pooled to before three convolutions, and the delivery.
JOBS = {
    "input-bound": (7, "shard"),
    "input-bound ensemble": (7, "replicate"),
    "compute-bound": (56, "shard"),
}


def build_step(
    side: int, images: tf.Tensor, labels: tf.Tensor, compressor: str = "topk", classes: int = 1000
) -> tf.Operation:
    hidden = images[:, :: SIZE // side, :: SIZE // side]
    for _ in range(3):
        hidden = tf.layers.conv2d(hidden, 48, 3, padding="same", activation=tf.nn.relu)
    logits = tf.layers.dense(tf.reduce_mean(hidden, [1, 2]), classes)
    optimizer = tf.train.MomentumOptimizer(0.001, 0.9)
    if not roles.is_ensemble():
        grace = grace_from_params({"compressor": compressor, "compress_ratio": 0.01})
        optimizer = hvd.DistributedOptimizer(optimizer, grace=grace)
    return optimizer.minimize(tf.losses.sparse_softmax_cross_entropy(labels % classes, logits))


def median_rates(workload: Workload, splits: List[Split], rounds: int) -> Dict[Split, float]:
    rates: Dict[Split, List[float]] = {split: [] for split in splits}
    for _ in range(rounds):
        for split, values in rates.items():
            seconds = run_trial(workload, split, TRIAL_SECONDS).step_seconds
            values.append(split.compute_ranks * BATCH_SIZE / seconds)
    return {split: statistics.median(values) for split, values in rates.items()}


def main() -> None:
    hvd.init()
    pipeline = Pipeline(dataset_dir=Path(sys.argv[1]), image_size=SIZE, batch_size=BATCH_SIZE)
    for name, (side, delivery) in JOBS.items():
        step = functools.partial(build_step, side)
        findings = tune(pipeline, step, delivery=delivery).as_dict()
        predicted = {Split(**one["split"]): one for one in findings["splits"]}
        workload, chosen = workload_of(pipeline, step, None), Split(**findings["best"])
        rates = median_rates(workload, all_splits(hvd.size(), delivery), ROUNDS)
        fastest = sorted(rates, key=rates.__getitem__)[-FINALISTS:]
        finals = median_rates(workload, sorted({chosen, *fastest}), FINAL_ROUNDS)
        if hvd.rank() > 0:
            continue
        print_table(
            f"Examples per second of the {name} workload, on {hvd.size()} ranks",
            ["", "predicted", "limited by", "measured", "again"],
            [
                [split.describe(), f"{one['predicted']:.0f}", one["limit"], f"{rates[split]:.0f}"]
                + [f"{finals[split]:.0f}" if split in finals else ""]
                for split, one in predicted.items()
            ],
        )
        share = finals[chosen] / max(finals.values())
        claim = f"the choice, {chosen.describe()}, is within 10% of the best"
        print_target(claim, f"{share:.0%} of it", share >= 0.9)


if __name__ == "__main__":
    main()
