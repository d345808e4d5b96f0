"""What a rank receives on 4 and on 8 ranks, by allgather and by alltoall, and what MNIST learns.

Run as `-m gradwire.benchmarks.many_ranks DATA`. It starts itself on the ranks.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Dict

import gradwire.tensorflow as hvd
from gradwire.benchmarks.mnist_quality import BATCH_SIZE, STEPS, Outcome, train
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.launcher import run_ranks
from gradwire.pipelines.io.mnist import read_digits

FEW, MANY = 4, 8
MOST_GROWTH, ALLOWED_GAP = 1.3, 1.0
DENSE = ("none", "allreduce")
SETTINGS = [
    DENSE,
    *((name, way) for name in ("topk", "u8bit") for way in ("allgather", "alltoall")),
]

_STEPS_FOR_BYTES = 10


def on_each_rank(data: Path, out: Path) -> None:
    hvd.init()
    warnings.filterwarnings("ignore", ".* moves more than no compression")  # The table shows it.
    training, test = read_digits(data, "train"), read_digits(data, "t10k")
    outcomes = []
    for name, way in SETTINGS:
        learns = hvd.size() == MANY and way != "allgather"
        steps = STEPS if learns else _STEPS_FOR_BYTES
        outcomes.append(train(name, training, test, steps, communicator=way))
    if hvd.rank() == 0:
        out.write_text(json.dumps(outcomes))


def _outcomes(data: str, ranks: int) -> Dict[object, Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "outcomes.json")
        code = run_ranks(["-m", "gradwire.benchmarks.many_ranks", data, str(out)], ranks)
        if code != 0:
            raise SystemExit(code)
        return {key: Outcome(*one) for key, one in zip(SETTINGS, json.loads(out.read_text()))}


def main(data: str) -> None:
    few, many = _outcomes(data, FEW), _outcomes(data, MANY)
    growth = {key: many[key].received_bytes / few[key].received_bytes for key in SETTINGS}
    print_table(
        f"Bytes that rank 0 receives a step, and MNIST after {STEPS} steps of {BATCH_SIZE} images "
        f"on each of {MANY} ranks",
        ["", f"{FEW} ranks", f"{MANY} ranks", "growth", "accuracy %"],
        [
            [
                " by ".join(key),
                *(f"{each[key].received_bytes:,.0f}" for each in (few, many)),
                f"{growth[key]:.2f}x",
                "-" if "allgather" in key else f"{many[key].accuracy:.2f}",
            ]
            for key in SETTINGS
        ],
    )
    sliced = [key for key in SETTINGS if "alltoall" in key]
    most = max(growth[key] for key in sliced)
    print_target(f"alltoall grows by at most {MOST_GROWTH}x", f"{most:.2f}x", most <= MOST_GROWTH)
    gap = max(many[DENSE].accuracy - many[key].accuracy for key in sliced)
    print_target(f"it is within {ALLOWED_GAP:g} point of dense", f"{gap:.2f}", gap <= ALLOWED_GAP)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        on_each_rank(Path(sys.argv[1]), Path(sys.argv[2]))
    else:
        main(sys.argv[1])
