"""The U-Net job's Dice against time at 10 Mb/s and 100 ms, beside dense training without a limit.

The hosts share a disk, since only the time of the steps counts. A link changes no bit of a step, so
the slowest contenders learn on a free link, and their curves are drawn at their measured pace.
"""

import math
import statistics
import tempfile
from typing import Dict, List, Sequence

import numpy as np
from matplotlib.figure import Figure

from benchmarks import pytorch_peer
from benchmarks.harness import UNET, UPDATES, print_table, save_chart, spread, train
from gradwire.launcher.namespaces import EmulatedHosts, linked_hosts

MBITS, DELAY_MS, SEEDS, GOAL = 10, 100, (0, 1, 2), 0.6
EVERY, SCORED_STEPS, STEPS, PERIOD = 25, 300, 1000, 25
DENSE, OURS = "dense, no limit and no delay", "updates, with the delay that the job chooses"
LOCAL = f"PyTorch's post-local SGD, period {PERIOD}"
_UNDELAYED = ("--set", "sync_delay=0")
_FLAGS = {
    DENSE: ("--compressor", "none"),
    OURS: UPDATES,
    "updates, sync_every=8 and no delay": (*UPDATES, *_UNDELAYED, "sync_every=8"),
    # The same rule: each rank's own optimizer, and the mean of the weights after each period.
    LOCAL: ("--compressor", "none", "--sync", "updates", *_UNDELAYED, f"sync_every={PERIOD}"),
}
_SLOW_DENSE_STEPS = 3


def _curve(hosts: EmulatedHosts, flags: Sequence[object], *lengths: int) -> np.ndarray:
    """A row for each evaluation: its step, the seconds of training until then, and the Dice.

    The first length is scored all the way, and a second one at its end.
    """
    with tempfile.TemporaryDirectory() as folder:
        for steps, count in zip(lengths, (math.ceil(lengths[0] / EVERY), 1)):
            length = ("--steps", steps, "--evaluations", count)
            result = train(*hosts.gradwire("train"), *UNET, *flags, *length, folder=folder)
    scores = result["evaluations"]
    return np.array([[at["step"], at["seconds"], at["metrics"]["dice_defective"]] for at in scores])


def _cells(curves: List[np.ndarray]) -> List[str]:
    seconds = [curve[curve[:, 2] >= GOAL, 1].min(initial=math.inf) for curve in curves]
    cells = [spread(seconds, statistics.mean, 1)]
    for step in (SCORED_STEPS, STEPS):
        scores = [score for curve in curves for at, _, score in curve if at == step]
        cells.append(spread(scores, statistics.mean, 3) if scores else "")
    return cells


def draw(curves: Dict[str, List[np.ndarray]], slow_step: float) -> Figure:
    figure = Figure(figsize=(8, 4))
    axes = figure.subplots()
    for name, of_seeds in curves.items():
        _, seconds, dice = np.mean(of_seeds, axis=0).T
        axes.semilogx(seconds, dice, label=f"{name}, projected" if name == LOCAL else name)
    steps, _, dice = np.mean(curves[DENSE], axis=0).T
    axes.semilogx(steps * slow_step, dice, label=f"dense, projected from {slow_step:.1f} s a step")
    link = f"{MBITS} Mb/s with a round trip of {DELAY_MS} ms"
    axes.set(title=f"The U-Net on DAGM 2007, on two hosts at {link}")
    axes.set(xlabel="Seconds of training", ylabel="Dice on the held-out defects")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), fontsize="small")
    return figure


def main(data: str) -> None:
    pytorch_peer.install()
    curves: Dict[str, List[np.ndarray]] = {name: [] for name in _FLAGS}
    far_hosts = linked_hosts(mbits=MBITS, cores_each=1, delay_ms=DELAY_MS)
    with linked_hosts(cores_each=1) as near, far_hosts as far:
        slow_step = _curve(far, ("--data", data), _SLOW_DENSE_STEPS)[-1, 1] / _SLOW_DENSE_STEPS
        pytorch = list(pytorch_peer.step_seconds(["eager", "averaging"], far).values())
        for seed in SEEDS:
            for name in [name for name in _FLAGS if pytorch or name != LOCAL]:
                hosts, flags = near if name in (DENSE, LOCAL) else far, _FLAGS[name]
                lengths = (SCORED_STEPS, STEPS) if name in (DENSE, OURS) else (SCORED_STEPS,)
                curves[name].append(
                    _curve(hosts, ("--data", data, "--seed", seed, *flags), *lengths)
                )
    for curve in curves[LOCAL]:
        curve[:, 1] = curve[:, 0] * ((PERIOD - 1) * pytorch[0] + pytorch[1]) / PERIOD
    curves = {name: of_seeds for name, of_seeds in curves.items() if of_seeds}
    print_table(
        f"The mean and the range of {len(SEEDS)} seeds, scored every {EVERY} steps",
        ["", f"seconds to {GOAL:.2f}", f"Dice at step {SCORED_STEPS}", f"at step {STEPS:,}"],
        [[name, *_cells(of_seeds)] for name, of_seeds in curves.items()],
    )
    save_chart(draw(curves, slow_step), "dice.svg")
