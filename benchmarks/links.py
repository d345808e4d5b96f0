"""A training step over rate-limited links, beside Horovod, the stock-op baseline and PyTorch.

Run as `-m gradwire.benchmarks.slow_links [MODEL ...]`. It writes links.json and links.svg.
"""

import json
import sys
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence, Tuple

from gradwire.benchmarks.link_chart import JOB_TOP_K, JOB_UPDATES, JOBS, NO_LINK, draw
from gradwire.benchmarks.link_models import MODELS
from gradwire.benchmarks.exchanges import ALONE, AUTO, DENSE, OURS, PEERS, STOCK, TOP_K
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.benchmarks.two_hosts import TwoHosts, two_hosts
from gradwire.errors import UsageError
from gradwire.files import write_text

SLOW, GIGABIT, UNLIMITED = "100 Mb/s", "1 Gb/s", "unlimited"
LINKS = {SLOW: 100, GIGABIT: 1000, UNLIMITED: None}
OUT = Path("runs", "links")
_FLAGS = {
    JOB_TOP_K: ["--compressor", "topk"],
    JOB_UPDATES: ["--compressor", "topk+sign", "--sync", "updates", "--ratio", "0.001"],
}

Figures = Dict[str, Dict[str, Dict[str, Dict[str, Any]]]]
"""By link, model and contender."""


def _measure(models: Sequence[str]) -> Figures:
    with two_hosts() as hosts:
        figures = {}
        for link, mbits in LINKS.items() if hosts.are_real else [(NO_LINK, None)]:
            print(f"Measuring: {link}", flush=True)
            figures[link] = hosts.figures_of("exchanges", models, mbits)
            if "unet" in models:
                figures[link][JOBS] = _real_jobs(hosts, mbits)
        return figures


def _real_jobs(hosts: TwoHosts, mbits: Optional[float]) -> Dict[str, Dict[str, Any]]:
    seconds = {f"PyTorch {hook}": each for hook, each in hosts.steps_of_pytorch(mbits).items()}
    seconds.update({name: hosts.step_of_job("unet", _FLAGS[name], mbits) for name in _FLAGS})
    return {name: {"seconds": each} for name, each in seconds.items()}


def _print_jobs(figures: Figures) -> None:
    cases = {link: models[JOBS] for link, models in figures.items() if JOBS in models}
    if not cases:
        return
    print_table(
        "The real U-Net job's step beside PyTorch's DistributedDataParallel, in ms",
        ["", *next(iter(cases.values()))],
        [
            [link, *(f"{1000 * each['seconds']:.1f}" for each in case.values())]
            for link, case in cases.items()
        ],
    )
    for link in (SLOW, GIGABIT):
        peers = [
            each["seconds"] for name, each in cases.get(link, {}).items() if name not in _FLAGS
        ]
        if peers:
            gain = min(peers) / cases[link][JOB_TOP_K]["seconds"]
            print_target(f"{link}: topk is faster than PyTorch's best", f"{gain:.2f}x", gain > 1)


def _models(figures: Figures) -> List[str]:
    return [model for model in next(iter(figures.values())) if model in MODELS]


def _cases(figures: Figures) -> List[Tuple[str, str, Dict[str, Dict[str, Any]]]]:
    models = _models(figures)
    return [(model, link, figures[link][model]) for model in models for link in figures]


def _print_steps(figures: Figures) -> None:
    names = [ALONE, *PEERS, *OURS]
    print_table(
        "A step on two ranks, in ms\n"
        + "\n".join(f"  {model}: {MODELS[model].__doc__}" for model in _models(figures)),
        ["", *names, "auto chose"],
        [
            [
                f"{model}, {link}",
                *(f"{1000 * case[name]['seconds']:.1f}" for name in names),
                case[AUTO]["setting"],
            ]
            for model, link, case in _cases(figures)
        ],
    )


def _print_checks(figures: Figures) -> None:
    def counted(case: Dict[str, Dict[str, Any]], name: str) -> str:
        # Horovod's ranks talk all the time, also when there is nothing to exchange.
        idle = case[ALONE]["counted_bytes"] * case[name]["seconds"] / case[ALONE]["seconds"]
        ours = case[name]
        net = ours["counted_bytes"] - min(idle, case[ALONE]["counted_bytes"])
        return f"{net / ours['reported_bytes']:.2f}x of {ours['reported_bytes'] / 1000:,.0f} kB"

    if NO_LINK not in figures:
        print_table(
            "What the interface counted, less the idle traffic, of the bytes that gradwire reports",
            ["", *OURS],
            [
                [f"{model}, {link}", *(counted(case, name) for name in OURS)]
                for model, link, case in _cases(figures)
            ],
        )
    print_table(
        "The cost model's step, against the measured one",
        ["", *OURS],
        [
            [f"{model}, {link}", *(f"{_error(case[name]):+.0%}" for name in OURS)]
            for model, link, case in _cases(figures)
        ],
    )


def _error(ours: Dict[str, Any]) -> float:
    return float(ours["predicted_seconds"] / ours["seconds"] - 1)


def _print_targets(figures: Figures) -> None:
    def ratio(model: str, link: str, one: str, other: str) -> float:
        case = figures[link][model]
        return float(case[one]["seconds"] / case[other]["seconds"])

    for model, link, most in [("dense", GIGABIT, 1.25), ("unet", GIGABIT, 1.08)]:
        if model in figures.get(link, ()):
            cost = ratio(model, link, TOP_K, ALONE)
            claim = f"{model}, {link}: topk takes at most {most}x no exchange"
            print_target(claim, f"{cost:.3f}x", cost <= most)
    gains = [
        ("dense", GIGABIT, DENSE, 3.0),
        ("dense", GIGABIT, STOCK, 1.9),
        ("unet", SLOW, DENSE, 5),
    ]
    for model, link, peer, least in gains + [("unet", GIGABIT, peer, 1.0) for peer in PEERS]:
        if model in figures.get(link, ()):
            gain = ratio(model, link, peer, TOP_K)
            claim = f"{model}, {link}: topk is over {least:g}x as fast as {peer}"
            print_target(claim, f"{gain:.2f}x", gain > least)
    cases = _cases(figures)
    cost, model, link = max(
        (ratio(model, link, AUTO, DENSE), model, link) for model, link, _ in cases
    )
    print_target(
        f"auto takes at most 1.05x {DENSE}", f"{cost:.2f}x ({model}, {link})", cost <= 1.05
    )
    error, *where = max(
        (abs(_error(case[name])), model, link, name) for model, link, case in cases for name in OURS
    )
    print_target("the cost model is within 20%", f"{error:.0%} ({', '.join(where)})", error <= 0.2)


def main(models: Sequence[str]) -> None:
    for model in set(models) - set(MODELS):
        raise UsageError(f"The link benchmark has no {model!r}. Choose from {', '.join(MODELS)}.")
    figures = _measure(models or list(MODELS))
    _print_steps(figures)
    _print_checks(figures)
    _print_targets(figures)
    _print_jobs(figures)
    OUT.mkdir(parents=True, exist_ok=True)
    write_text(OUT / "links.json", json.dumps(figures, indent=2) + "\n")
    write_text(OUT / "links.svg", draw(figures))
    print(f"\nThe figures and their chart are in {OUT}.")


if __name__ == "__main__":
    main(sys.argv[1:])
