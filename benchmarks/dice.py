"""The U-Net job's Dice against time at 10 Mb/s, beside dense training without a limit.

Run as `-m gradwire.benchmarks.time_to_dice DATA`. It writes dice.json and dice.svg.
"""

import json
import math
import statistics
import sys
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Sequence

import numpy as np

from gradwire.benchmarks.dice_chart import Line, draw
from gradwire.benchmarks.dice_run import EVERY
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.benchmarks.two_hosts import two_hosts
from gradwire.files import write_text

DICE, MBITS, SEEDS, MOST_DELAY = 0.60, 10, (0, 1, 2), 1.25
OUT = Path("runs", "dice")

Curve = Sequence[Sequence[float]]
"""A step, the seconds of training, and the Dice."""


class Setting(NamedTuple):
    row: str
    mbits: Optional[float] = MBITS
    steps: int = 1000
    allowed_loss: Optional[float] = None


DENSE, TOP_K = "dense, no limit on the link", "top-k of the gradients, 1%"
SETTINGS = {
    DENSE: Setting("none", None),
    "updates, topk+sign at 0.1%": Setting("topk+sign@0.001@sync=updates", allowed_loss=0.04),
    "updates, topk+sign at 1%": Setting("topk+sign@0.01@sync=updates", allowed_loss=0.02),
    TOP_K: Setting("topk@0.01", steps=250),
}
_SLOW_DENSE_STEPS = 3


def seconds_to_dice(curve: Curve) -> float:
    return next((seconds for _, seconds, dice in curve if dice >= DICE), math.inf)


def _dice_at(curves: Sequence[Curve], step: int) -> List[float]:
    return [dice for curve in curves for at, _, dice in curve if at == step]


def _spread(values: Sequence[float], digits: int) -> str:
    if not values:
        return "-"
    figures = statistics.mean(values), min(values), max(values)
    return "{} ({} to {})".format(*(f"{figure:.{digits}f}" for figure in figures))


def _print(found: Dict[str, List[Curve]], where: str) -> None:
    seconds = {name: list(map(seconds_to_dice, curves)) for name, curves in found.items()}
    print_table(
        f"The mean and the range of {len(SEEDS)} seeds, scored every {EVERY} steps, on {where}",
        ["", f"seconds to {DICE:.2f}", "Dice at step 250", "at step 1,000"],
        [
            [
                name,
                _spread(seconds[name], 1),
                *(_spread(_dice_at(curves, at), 3) for at in (250, 1000)),
            ]
            for name, curves in found.items()
        ],
    )
    updates = {name: each.allowed_loss for name, each in SETTINGS.items() if each.allowed_loss}
    for name, allowed in updates.items():
        for step in (250, 1000):
            dense, own = (statistics.mean(_dice_at(found[key], step)) for key in (DENSE, name))
            claim = f"{name} is within {allowed} of dense at step {step:,}"
            print_target(claim, f"{own - dense:+.3f}", dense - own <= allowed)
    delay = min(statistics.mean(seconds[name]) for name in updates) / statistics.mean(
        seconds[DENSE]
    )
    print_target(
        f"updates take at most {MOST_DELAY}x as long", f"{delay:.2f}x", delay <= MOST_DELAY
    )


def _lines(found: Dict[str, List[Curve]], slow_step: float) -> List[Line]:
    means: Dict[str, Curve] = {name: np.mean(curves, 0).tolist() for name, curves in found.items()}
    lines = [Line(name, [point[1:] for point in points]) for name, points in means.items()]
    # The link changes no bit of a step, and the whole run would take hours.
    slow = [(step * slow_step, dice) for step, _, dice in means[DENSE]]
    return [*lines, Line(f"dense, projected from {slow_step:.1f} s a step", slow)]


def main(data: str) -> None:
    found: Dict[str, List[Curve]] = {name: [] for name in SETTINGS}
    with two_hosts() as hosts:
        for seed in SEEDS:
            for name, (row, mbits, steps, _) in SETTINGS.items():
                arguments = [data, f"{row}@seed={seed}@steps={steps}"]
                found[name].append(hosts.figures_of("dice_run", arguments, mbits))
        arguments = [data, f"none@steps={_SLOW_DENSE_STEPS}"]
        slow_step = hosts.figures_of("dice_run", arguments, MBITS)[-1][1] / _SLOW_DENSE_STEPS
    OUT.mkdir(parents=True, exist_ok=True)
    write_text(OUT / "dice.json", json.dumps({"curves": found, "slow_step": slow_step}) + "\n")
    where = hosts.describe(f"{MBITS} Mb/s")
    _print(found, where)
    write_text(
        OUT / "dice.svg", draw(f"The U-Net on DAGM 2007, on {where}", _lines(found, slow_step))
    )
    print(f"\nThe curves and their chart are in {OUT}.")


if __name__ == "__main__":
    main(sys.argv[1])
