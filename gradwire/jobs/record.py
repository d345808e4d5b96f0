"""runs.json: how each run of a job was started, on what, and how it ended."""

import contextlib
import datetime
import importlib
import os
import platform
import shlex
import socket
import time
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence

import gradwire
from gradwire.checkpoints.restoring import Restored
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.files import MalformedFile, parsing, read_stored, write_stored
from gradwire.jobs.console import Console
from gradwire.jobs.spec import JobSpec, changes
from gradwire.runtime import threads_per_rank
from gradwire.runtime.leaving import RESTART_CAUSE
from gradwire.stack.packages import distributions_in
from gradwire.training.history import Point
from gradwire.training.hooks import LoopHook
from gradwire.user_code import Reference

FILE_NAME = "runs.json"
FORMAT_VERSION = 1

_FIRST_STEP = "first_step_time"
_PACKAGES = ("tensorflow", "horovod", "numpy")


def read(model_dir: Path) -> List[Dict[str, Any]]:
    """No job depends on a garbled record, which starts anew."""
    path = model_dir / FILE_NAME
    with contextlib.suppress(MalformedFile), parsing(path):
        return list(map(dict, (read_stored(path, FORMAT_VERSION) or {"runs": []})["runs"]))
    return []


def interruptions(model_dir: Path) -> List[Dict[str, Any]]:
    """Those that each run has recorded of its start, with the time of that."""
    runs = [run for run in read(model_dir) if isinstance(run.get("interruption"), dict)]
    return [{"at": run.get("started"), **run["interruption"]} for run in runs]


class RunRecord(LoopHook):
    """Of the present run. All ranks make one, and rank 0 writes it."""

    def __init__(
        self,
        model_dir: Path,
        command_line: Sequence[str],
        saved: Optional[JobSpec],
        spec: JobSpec,
        console: Console,
    ) -> None:
        everyone = Group.of_all_ranks()
        hosts = allgather_value(everyone, socket.gethostname())
        self._path = model_dir / FILE_NAME if everyone.rank == 0 else None
        self._earlier = read(model_dir) if self._path else []
        used = [name for name in (spec.model, spec.grace["compressor"]) if name in spec.code]
        code = {Reference.parse(name).title: Reference.parse(name).sha256() for name in used}
        added = os.environ.get("GRADWIRE_PACKAGES")
        self._run: Dict[str, Any] = {
            "started": _now(),
            "command": " ".join(map(shlex.quote, command_line)),
            "working_directory": os.getcwd(),
            "versions": {
                "gradwire": gradwire.__version__,
                "python": platform.python_version(),
                **{name: importlib.import_module(name).__version__ for name in _PACKAGES},
            },
            "added_packages": distributions_in(Path(added)) if added else [],
            "hosts": {name: hosts.count(name) for name in hosts},
            "threads_per_rank": threads_per_rank(),
            "code_sha256": code,
            "changed_settings": changes(saved, spec) if saved else {},
            "ended": None,
        }
        self._interruption = self._describe_interruption()
        if self._interruption:
            self._run["interruption"] = self._interruption
        self._saved_at = 0.0
        before = self._earlier[-1].get("code_sha256", {}) if saved and self._earlier else {}
        for name in [name for name in code if before.get(name, code[name]) != code[name]]:
            console.warn(f"The code of {name} has changed since the job's last run.")
        self._write()

    def after_restore(self, restored: Restored) -> None:
        self._saved_at = restored.manifest.time
        if self._interruption:
            self._interruption.update(step=restored.manifest.step, lost_parts=restored.lost_parts)

    def after_step(self, point: Point, last_step: Optional[int]) -> None:
        if _FIRST_STEP in self._run:
            return
        self._run[_FIRST_STEP] = now = time.time()
        # The time since the checkpoint is lost, but an earlier run may have counted some of it.
        since = max([self._saved_at, *(run.get(_FIRST_STEP, 0) for run in self._earlier)])
        if self._interruption and since:
            self._interruption["seconds"] = round(max(0, now - since), 1)
        self._write()

    def _describe_interruption(self) -> Dict[str, Any]:
        """Empty unless the launcher has started this run by itself, or the hosts have changed."""
        cause, hosts = os.environ.get(RESTART_CAUSE), self._run["hosts"]
        before = self._earlier[-1].get("hosts", hosts) if self._earlier else hosts
        is_cut_off = bool(self._earlier) and self._earlier[-1].get("ending") != "finished"
        if not cause and not (is_cut_off and set(before) != set(hosts)):
            return {}
        return {
            "cause": cause or "the command was run again on other hosts",
            "lost_hosts": sorted(set(before) - set(hosts)),
            "joined_hosts": sorted(set(hosts) - set(before)),
            "step": 0,
            "lost_parts": [],
            "seconds": None,
        }

    def end(self, ending: str, **facts: Any) -> None:
        self._run.update(ended=_now(), ending=ending, **facts)
        self._write()

    def _write(self) -> None:
        if self._path:
            # On a full disk, the checkpoint says what is wrong.
            with contextlib.suppress(OSError):
                write_stored(self._path, FORMAT_VERSION, {"runs": [*self._earlier, self._run]})


def _now() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")
