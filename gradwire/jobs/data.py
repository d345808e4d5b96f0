"""Opens a job's data, and tells whether it is still the data that the job was trained on."""

import dataclasses
import hashlib
import itertools
import os
from pathlib import Path
from typing import Iterator, NamedTuple, Optional, Sequence

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import UsageError
from gradwire.estimators.params import storable
from gradwire.estimators.task import TaskData
from gradwire.files import is_address, names_something, paths_matching
from gradwire.jobs import stored
from gradwire.jobs.console import Console
from gradwire.jobs.spec import JobSpec

# Bounds on the time that a fingerprint of files takes.
_LISTED_FILES, _READ_FILES, _READ_BYTES = 10_000, 100, 1 << 18


class Data(NamedTuple):
    examples: Optional[TaskData]
    """None for a task with an `input_fn`, which opens the data itself."""
    description: str
    fingerprint: str

    @property
    def skipped(self) -> Sequence[str]:
        return self.examples.skipped if self.examples else ()

    @property
    def is_known_by_its_files(self) -> bool:
        """Then a changed fingerprint may come from a file that is no part of the data."""
        return not (self.examples and self.examples.fingerprint)

    def completing(self, spec: JobSpec) -> JobSpec:
        """`spec` with what follows from the data."""
        derived = dict(self.examples.derived_params) if self.examples else {}
        for name in sorted(set(derived) - set(storable(derived))):
            raise UsageError(f"derived_params[{name!r}] is saved, so it must be of JSON's types.")
        return dataclasses.replace(
            spec, derived_params=storable(derived), data_fingerprint=self.fingerprint
        )


def open_data(spec: JobSpec, console: Optional[Console] = None) -> Data:
    path = None if spec.data_path is None else Path(spec.data_path)
    is_local = path is not None and not is_address(str(spec.data_path))
    if path and is_local and not names_something(path):
        raise UsageError(f"The job's data was at {path}, which is gone. Name it with --data.")
    task, examples = spec.task(trains=False), None
    if task.defines("open_data"):
        examples = task.open_data(path, spec.on_bad_record == "skip")
        if not isinstance(examples, TaskData):
            raise UsageError(f"open_data must return a TaskData; got {examples!r}.")
    description = examples and examples.description
    fingerprint = examples and examples.fingerprint
    data = Data(
        examples,
        description or spec.data_path or f"{spec.title}'s own",
        fingerprint or (_fingerprint(path) if path and is_local else spec.data_path or ""),
    )
    if console:
        console.say(f"Data: {data.description}")
        console.list_skipped(data.skipped)
    return data


def require_the_same_everywhere(data: Data, console: Console) -> None:
    """Hosts that share no file system each have a copy. All ranks call it."""
    copies = allgather_value(Group.of_all_ranks(), [data.fingerprint, data.description])
    others = [rank for rank, copy in enumerate(copies) if copy[0] != copies[0][0]]
    if others and data.is_known_by_its_files:
        console.warn(f"Rank {others[0]} finds other files under --data than rank 0.")
    elif others:
        raise UsageError(
            f"Rank {others[0]} finds other data ({copies[others[0]][1]}) than rank 0 "
            f"({copies[0][1]}). Every host needs the same files at the same path."
        )


def _fingerprint(path: Path) -> str:
    """Of the files' sizes and beginnings, and in a folder of their names."""
    digest = hashlib.sha256()
    for number, file in enumerate(itertools.islice(_files_at(path), _LISTED_FILES)):
        name = file.relative_to(path) if path in file.parents else ""
        digest.update(ascii([str(name), file.stat().st_size]).encode())
        if number < _READ_FILES and os.access(file, os.R_OK):
            with file.open("rb") as handle:
                digest.update(handle.read(_READ_BYTES))
    return f"files-{digest.hexdigest()[:16]}"


def _files_at(path: Path) -> Iterator[Path]:
    """Not hidden ones, code or job folders, which often lie beside the data."""
    for match in [path] if path.exists() else sorted(paths_matching(path)):
        if match.is_file():
            yield match
        for folder, folders, names in os.walk(match):
            is_a_job = stored.SETTINGS in names and "lock" in names or stored.COMPARISON in names
            folders[:] = [] if is_a_job else sorted(one for one in folders if one[0] not in "._")
            for name in [] if is_a_job else sorted(names):
                file = Path(folder, name)
                if name[0] != "." and file.suffix != ".py" and file.is_file():
                    yield file
