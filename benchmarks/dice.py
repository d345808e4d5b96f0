"""The U-Net job's Dice against time at 10 Mb/s, beside dense training without a limit."""

import math
import statistics
from typing import Dict, List

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import UNET, print_table, save_chart, spread, train
from gradwire.launcher.namespaces import EmulatedHosts, linked_hosts

MBITS, SEEDS, STEPS, EVERY, GOAL = 10, (0, 1, 2), 1000, 25, 0.6
DENSE = "dense, no limit on the link"
_UPDATES = ("--compressor", "topk+sign", "--sync", "updates", "--ratio")
_FLAGS = {
    DENSE: ("--compressor", "none"),
    "updates, topk+sign at 0.1%": (*_UPDATES, "0.001"),
    "updates, topk+sign at 1%": (*_UPDATES, "0.01"),
    "top-k of the gradients, 1%": ("--compressor", "topk", "--ratio", "0.01"),
}
_SLOW_DENSE_STEPS = 3


def _curve(hosts: EmulatedHosts, data: str, name: str, steps: int, seed: int) -> np.ndarray:
    """A row for each evaluation: its step, the seconds of training until then, and the Dice."""
    flags = ["--steps", steps, "--evaluations", math.ceil(steps / EVERY), "--seed", seed]
    result = train(*hosts.gradwire("train"), *UNET, "--data", data, *_FLAGS[name], *flags)
    scores = result["evaluations"]
    return np.array([[at["step"], at["seconds"], at["metrics"]["dice_defective"]] for at in scores])


def _cells(curves: List[np.ndarray]) -> List[str]:
    seconds = [curve[curve[:, 2] >= GOAL, 1].min(initial=math.inf) for curve in curves]
    cells = [spread(seconds, statistics.mean, 1)]
    for step in (250, STEPS):
        cells.append(spread([curve[step // EVERY - 1, 2] for curve in curves], statistics.mean, 3))
    return cells


def draw(curves: Dict[str, List[np.ndarray]], slow_step: float) -> Figure:
    figure = Figure(figsize=(8, 4))
    axes = figure.subplots()
    for name, of_seeds in curves.items():
        _, seconds, dice = np.mean(of_seeds, axis=0).T
        axes.semilogx(seconds, dice, label=name)
    # The link changes no bit of a step, and the whole run would take hours.
    steps, _, dice = np.mean(curves[DENSE], axis=0).T
    axes.semilogx(steps * slow_step, dice, label=f"dense, projected from {slow_step:.1f} s a step")
    axes.set(title=f"The U-Net on DAGM 2007, on two hosts at {MBITS} Mb/s")
    axes.set(xlabel="Seconds of training", ylabel="Dice on the held-out defects")
    axes.legend()
    return figure


def main(data: str) -> None:
    curves: Dict[str, List[np.ndarray]] = {name: [] for name in _FLAGS}
    with linked_hosts(mbits=MBITS, cores_each=1) as hosts:
        slow_step = _curve(hosts, data, DENSE, _SLOW_DENSE_STEPS, 0)[-1, 1] / _SLOW_DENSE_STEPS
        for seed in SEEDS:
            for name in _FLAGS:
                hosts.set_rate(None if name == DENSE else MBITS)
                curves[name].append(_curve(hosts, data, name, STEPS, seed))
    print_table(
        f"The mean and the range of {len(SEEDS)} seeds, scored every {EVERY} steps",
        ["", f"seconds to {GOAL:.2f}", "Dice at step 250", f"at step {STEPS:,}"],
        [[name, *_cells(of_seeds)] for name, of_seeds in curves.items()],
    )
    save_chart(draw(curves, slow_step), "dice.svg")
