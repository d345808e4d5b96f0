"""The seconds from a command to its first training step, and those of the short commands."""

import os
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Callable, Dict, List, Sequence

from PIL import Image

from benchmarks.harness import GRADWIRE, UPDATES, print_table, run, spread
from gradwire.errors import GradwireError
from gradwire.runtime.environment import without_defaults

_TURNS = 3
_MANY = ("--model", Path(__file__).with_name("many_variables.py"))
_JOBS = {
    "U-Net": ("--model", "unet", "--compressor", "topk"),
    "Flow++": ("--model", "flow"),
    "1,000 variables, one rank": (*_MANY, "--np", 1),
    "1,000 variables, updates": (*_MANY, *UPDATES),
}


def to_first_step(command: Sequence[object]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        words, started = list(map(str, [*command, "--model-dir", folder])), time.perf_counter()
        environ, hidden = without_defaults(os.environ), subprocess.DEVNULL
        with subprocess.Popen(words, env=environ, stdout=subprocess.PIPE, stderr=hidden) as job:
            has_begun = any(line.startswith(b"step 1") for line in job.stdout or ())
            seconds = time.perf_counter() - started
            job.send_signal(signal.SIGHUP)
    if not has_begun:
        raise GradwireError(f"This job has taken no step: {' '.join(words)}")
    return seconds


def _to_the_end(command: Sequence[object]) -> float:
    started = time.perf_counter()
    run(*command)
    return time.perf_counter() - started


def _print(title: str, commands: Dict[str, Sequence[object]], timed: Callable[..., float]) -> None:
    seconds: Dict[str, List[float]] = {name: [] for name in commands}
    for _ in range(_TURNS):
        for name, flags in commands.items():
            seconds[name].append(timed([*GRADWIRE, *flags]))
    rows = [[name, spread(times, statistics.median, 1)] for name, times in seconds.items()]
    print_table(title, ["", "seconds"], rows)


def main() -> None:
    _print("From the command to the first step", dict(_JOBS), to_first_step)
    with tempfile.TemporaryDirectory() as folder:
        job = ("--model-dir", Path(folder, "job"))
        run(*GRADWIRE, *_JOBS["U-Net"], "--steps", 5, *job)
        Image.effect_noise((128, 128), 20).save(Path(folder, "image.png"))
        own = {"evaluate": (), "predict": ("--data", Path(folder, "image.png")), "export": ()}
        commands = {name: (name, *job, *flags) for name, flags in own.items()}
        _print("A trained U-Net, from the command to its exit", dict(commands), _to_the_end)
