"""Each rank's resident memory over a long job, read from outside at each checkpoint."""

import tempfile
import time
from pathlib import Path
from typing import Dict, List, Sequence

from gradwire.benchmarks.timing import print_table, print_target
from gradwire.benchmarks.harness import watched

STEPS, CHECKPOINT_EVERY = 10_000, 500
SHOWN = (1000, 4000, 7000, 10_000)
ALLOWED_GROWTH = 0.03
_SETTLING_SECONDS = 0.7  # For the steps to take back what they need after a checkpoint.

# The last checkpoint is followed by the evaluation, so the job goes on past the last reading.
_FLAGS = (
    *("--model", "mnist", "--batch-size", 2, "--steps", STEPS + CHECKPOINT_EVERY),
    *("--checkpoint-every", CHECKPOINT_EVERY),
)
JOBS = {
    "top-k, a preprocessor": ("--compressor", "topk", "--np", 3, "--preprocessors", 1),
    "pair averaging": ("--sync", "pair"),
}


def _megabytes(model_dir: Path, flags: Sequence[object]) -> Dict[int, List[float]]:
    """By rank, at each of the steps shown."""
    readings: Dict[int, List[float]] = {}
    with watched(model_dir, *_FLAGS, *flags) as job:
        for step in SHOWN:
            while job.is_running and job.saved_step() < step:
                time.sleep(0.1)
            time.sleep(_SETTLING_SECONDS)
            for rank, process in sorted(job.ranks().items()):
                readings.setdefault(rank, []).append(process.memory_info().rss / 1e6)
    return readings


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = {
            f"{name}: rank {rank}": readings
            for number, (name, flags) in enumerate(JOBS.items())
            for rank, readings in _megabytes(Path(folder, str(number)), flags).items()
        }
    print_table(
        "Resident memory in MB, of the MNIST network on generated images",
        ["Step", *(f"{step:,}" for step in SHOWN)],
        [[name, *(f"{each:.1f}" for each in readings)] for name, readings in rows.items()],
    )
    growth = max(readings[-1] / readings[0] - 1 for readings in rows.values())
    print_target(f"no rank grows by {ALLOWED_GROWTH:.0%}", f"{growth:.1%}", growth < ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
