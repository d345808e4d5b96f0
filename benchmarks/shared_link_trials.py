"""Times a small network on photographs under every split of the ranks, dense and with top-k.

Run on all ranks as `-m gradwire.benchmarks.shared_link_trials OUT.json DATA`.
"""

import functools
import json
import sys
from pathlib import Path
from typing import Dict

import gradwire.tensorflow as hvd
from gradwire.benchmarks.tuner_choice import BATCH_SIZE, SIZE, build_step, median_rates
from gradwire.pipelines import Pipeline
from gradwire.tune.costs import all_splits
from gradwire.tune.search import workload_of

COMPRESSORS = ("none", "topk")

_SIDE, _CLASSES, _ROUNDS = 14, 10_000, 3  # The last layer makes 2 MB of gradients.


def main(out: Path, data: Path) -> None:
    hvd.init()
    pipeline = Pipeline(dataset_dir=data, image_size=SIZE, batch_size=BATCH_SIZE)
    rates: Dict[str, Dict[str, float]] = {}
    for name in COMPRESSORS:
        step = functools.partial(build_step, _SIDE, compressor=name, classes=_CLASSES)
        splits = all_splits(hvd.size(), "shard")
        for split, rate in median_rates(workload_of(pipeline, step, None), splits, _ROUNDS).items():
            rates.setdefault(split.describe(), {})[name] = rate
    if hvd.rank() == 0:
        out.write_text(json.dumps(rates))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
