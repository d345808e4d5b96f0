"""How soon the default U-Net job reaches a Dice of 0.60 over a slow link, dense and with top-k.

Run as `-m gradwire.benchmarks.time_to_dice DATA`.
"""

import math
import statistics
import sys
from typing import Dict, List

from gradwire.benchmarks.dice_run import DICE, EVERY, MOST_STEPS
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.benchmarks.two_hosts import two_hosts

MBITS, SEEDS, LEAST_GAIN = 100, (0, 1, 2), 3.0


def main(data: str) -> None:
    rows = []
    seconds: Dict[str, List[float]] = {"none": [], "topk": []}
    with two_hosts() as hosts:
        for seed in SEEDS:
            for name, found in seconds.items():
                step, spent, dice = hosts.figures_of("dice_run", [data, name, seed], MBITS)
                found.append(spent if dice >= DICE else math.inf)
                rows.append([f"{name}, seed {seed}", str(step), f"{dice:.3f}", f"{spent:.1f}"])
    print_table(
        f"The first step with a Dice of {DICE:.2f}, of every {EVERY}th up to {MOST_STEPS}, on "
        + hosts.describe(f"{MBITS} Mb/s"),
        ["", "step", "Dice", "seconds of training"],
        sorted(rows),
    )
    gain = statistics.median(seconds["none"]) / statistics.median(seconds["topk"])
    print_target(f"top-k is there {LEAST_GAIN:g}x sooner", f"{gain:.2f}x", gain >= LEAST_GAIN)


if __name__ == "__main__":
    main(sys.argv[1])
