"""What further ranks, and a helper host, do for jobs that are limited by their input."""

import json
import os
import statistics
import string
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Dict, List, Sequence

import numpy as np

from benchmarks import input_models
from benchmarks.harness import GRADWIRE, print_table, run, spread, train
from gradwire.launcher.namespaces import EmulatedHosts, linked_hosts
from gradwire.pipelines.io.image_cache import LIMIT

Flags = Sequence[object]

MODEL = ("--model", input_models.__file__)
CLASSIFIER = ("--model", "mnist", "--set", "preprocessing=inception", "image_size=64", "width=0.1")
_ALONE, _HELPED = ("--hosts", "host0:1"), ("--preprocessors", 1)
_TURNS, _STEPS = 3, 200


def _generated(folder: Path) -> Dict[str, Flags]:
    random, text, table = np.random.RandomState(0), folder / "text.txt", folder / "table.csv"
    letters = list(string.ascii_letters + string.digits)
    words = ["".join(random.choice(letters, random.randint(2, 10))) for _ in range(5000)]
    lines = (" ".join(random.choice(words, random.randint(20, 400))) for _ in range(3000))
    text.write_text("\n".join(lines))
    np.savetxt(table, random.randn(5000, input_models.COLUMNS), "%.4f", ",")
    return {
        "text": (*MODEL, "--data", text, "--batch-size", 64, "--set", "kind=text"),
        "table": (*MODEL, "--data", table, "--batch-size", 128, "--set", "kind=table"),
    }


def _train(hosts: EmulatedHosts, *flags: object) -> Dict[str, Any]:
    return train(*hosts.gradwire("train", "--steps", _STEPS, *flags))


def _gains(turns: List[List[Dict[str, Any]]]) -> List[str]:
    """The first contender's rate, and the others' as multiples of it in the same turn."""
    first, *others = np.array([[one["examples_per_second"] for one in turn] for turn in turns]).T
    return [f"{np.median(first):,.0f}", *(spread(x / first, statistics.median, 2) for x in others)]


def _loads_per_example(job: Flags, ranks: int) -> str:
    with tempfile.TemporaryDirectory() as tally:
        train(*GRADWIRE, "--np", ranks, "--steps", _STEPS, *job, "--set", f"count_in={tally}")
        loads = sum(file.read_bytes().count(b"\n") for file in Path(tally).iterdir())
    return f"{loads / (_STEPS * ranks * int(str(job[job.index('--batch-size') + 1]))):.2f}"


def _two_lone_jobs(hosts: EmulatedHosts, job: Flags) -> Dict[str, Any]:
    """The most that two ranks can do, on a machine whose busy cores slow each other."""
    commands = [
        hosts.command(host, *GRADWIRE, "--np", 1, "--steps", _STEPS, *job) for host in (0, 1)
    ]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda command: train(*command), commands))
    return {"examples_per_second": sum(one["examples_per_second"] for one in results)}


def scaling(hosts: EmulatedHosts, job: Flags) -> List[str]:
    turns = [
        [_train(hosts, *job, *_ALONE), _train(hosts, *job), _two_lone_jobs(hosts, job)]
        for _ in range(_TURNS)
    ]
    return [*_gains(turns), *(_loads_per_example(job, ranks) for ranks in (4, 8))]


def helping(hosts: EmulatedHosts, job: Flags) -> List[str]:
    turns = []
    for _ in range(_TURNS):
        turns.append([_train(hosts, *job, *_ALONE)])
        for mbits in (1000, None):
            hosts.set_rate(mbits)
            turns[-1].append(_train(hosts, *job, *_HELPED))
    digests = {one["weights_sha256"][0] for turn in turns for one in turn}
    return [*_gains(turns), "the same" if len(digests) == 1 else "DIFFERENT"]


def waiting(hosts: EmulatedHosts, job: Flags) -> List[List[str]]:
    """The step sleeps for 0.6x the time that one core takes to load its batch."""
    job = (*job, "--set", f"sleep={0.6 * _train(hosts, *job, *_ALONE)['step_seconds']}")
    with tempfile.TemporaryDirectory() as folder:
        run(*hosts.gradwire("tune", *job, "--model-dir", folder))
        choice = json.loads(Path(folder, "tune.json").read_text())["command"].split("--np 2")[-1]
    splits = {
        "alone": _ALONE,
        "a helper": _HELPED,
        "both train": (),
        f"tune:{choice}": choice.split(),
    }
    results = {name: _train(hosts, *job, *flags) for name, flags in splits.items()}
    return [
        [name, f"{one['examples_per_second']:,.0f}", f"{one['input_wait_share']:.1%}"]
        for name, one in results.items()
    ]


def main(data: str) -> None:
    os.environ[LIMIT] = "0"
    photographs = (*MODEL, "--data", data, "--batch-size", 16)
    with tempfile.TemporaryDirectory() as folder, linked_hosts(cores_each=1) as hosts:
        jobs = {"photographs": photographs, **_generated(Path(folder))}
        header = ["", "One rank", "Two ranks", "Two lone jobs", "Loads on 4", "Loads on 8"]
        print_table(
            "Examples a second",
            header,
            [[name, *scaling(hosts, job)] for name, job in jobs.items()],
        )
        jobs = {
            "photographs": photographs,
            "classifier": (*CLASSIFIER, "--data", data, "--batch-size", 32),
        }
        header = ["", "Alone", "1 Gb/s", "Unlimited", "Weights"]
        print_table(
            "With a helper host",
            header,
            [[name, *helping(hosts, job)] for name, job in jobs.items()],
        )
        header = ["", "Examples a second", "Waited"]
        print_table("A step that leaves its core free", header, waiting(hosts, photographs))
