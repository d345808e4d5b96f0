"""Runs the command line as a child process, and finds its ranks and its progress from outside."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Dict, Iterator

import psutil

from gradwire.errors import TrainingError
from gradwire.runtime.environment import without_defaults

_RANK = "OMPI_COMM_WORLD_RANK"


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
def watched(model_dir: Path, *flags: object) -> Iterator[WatchedJob]:
    """Waits for the job at the end of the block, and requires it to succeed."""
    command = [sys.executable, "-m", "gradwire", "--model-dir", model_dir, *flags]
    log = model_dir.with_suffix(".log")
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=without_defaults(os.environ)
        )
    try:
        yield WatchedJob(process, model_dir)
        if process.wait(timeout=1800) != 0:
            raise TrainingError(f"The job ended with {process.returncode}:\n{log.read_text()}")
    finally:
        process.kill()
