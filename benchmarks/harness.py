"""Runs the command line as a child process, and finds its ranks and its progress from outside."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Dict, Iterator, Sequence

import psutil

from gradwire.errors import TrainingError
from gradwire.jobs.stored import FIRST_UNET_RECIPE
from gradwire.runtime.environment import without_defaults

GRADWIRE = (sys.executable, "-m", "gradwire")
_RANK = "OMPI_COMM_WORLD_RANK"

# About four seconds of steps, and as little as possible to evaluate after them.
_SHORT = {
    # PyTorch's step has this loss too, and clips nothing.
    "unet": ("--steps", 80, "--set", *(f"{key}={to}" for key, to in FIRST_UNET_RECIPE.items())),
    "allcnn": ("--steps", 80),
    "flow": ("--steps", 150, "--set", "iw_images=0", "inversion_images=0", "report_samples=0"),
    "ncf": ("--steps", 600),
}


class WatchedJob:
    def __init__(self, process: "subprocess.Popen[bytes]", model_dir: Path) -> None:
        self._process, self.model_dir = process, model_dir

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ranks(self) -> Dict[int, psutil.Process]:
        found = {}
        with contextlib.suppress(psutil.Error):
            for each in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error, KeyError):
                    if "gradwire.jobs.__main__" in each.cmdline():
                        found[int(each.environ()[_RANK])] = each
        return found

    def saved_step(self) -> int:
        manifests = self.model_dir.glob("model.ckpt-*.ranks.json")
        return max((int(path.name.split("-")[1].split(".")[0]) for path in manifests), default=0)

    def result(self) -> Dict[str, Any]:
        return dict(json.loads((self.model_dir / "result.json").read_text()))


@contextlib.contextmanager
def watched(
    model_dir: Path, *flags: object, command: Sequence[str] = GRADWIRE
) -> Iterator[WatchedJob]:
    """Waits for the job at the end of the block, and requires it to succeed."""
    words = [*command, "--model-dir", model_dir, *flags]
    log = model_dir.with_suffix(".log")
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, words)), stdout=output, stderr=output, env=without_defaults(os.environ)
        )
    try:
        yield WatchedJob(process, model_dir)
        if process.wait(timeout=1800) != 0:
            raise TrainingError(f"The job ended with {process.returncode}:\n{log.read_text()}")
    finally:
        process.kill()


def step_of_short_job(command: Sequence[str], model: str, *flags: str) -> float:
    """The `step_seconds` of a model's default job, which `command` starts."""
    with tempfile.TemporaryDirectory() as folder:
        words = "--model", model, *_SHORT[model], *flags
        with watched(Path(folder, "job"), *words, command=command) as job:
            pass
        return float(job.result()["step_seconds"])
