"""Opens a job's data, and tells whether it is still the data that the job was trained on."""

import dataclasses
import hashlib
import itertools
import os
from pathlib import Path
from typing import Dict, Iterator, NamedTuple, Optional, Sequence

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import UsageError
from gradwire.files import is_address, names_something, paths_matching
from gradwire.jobs import stored
from gradwire.jobs.console import Console
from gradwire.jobs.request import AUTO, JobFlags
from gradwire.jobs.spec import JobSpec, preset_values
from gradwire.pipelines.examples import ExampleInput, OnSkip
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order
from gradwire.pipelines.transport.stream import Input
from gradwire.training import datasets, sync
from gradwire.training.input_fn import InputFn
from gradwire.training.params import Params, storable
from gradwire.training.task import Constraints, TaskData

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
        saved = storable(derived)
        if len(saved) < len(derived):
            name = min(set(derived) - set(saved))
            raise UsageError(f"derived_params[{name!r}] is saved, so it must be of JSON's types.")
        return dataclasses.replace(spec, derived_params=saved, data_fingerprint=self.fingerprint)


def with_params_chosen(spec: JobSpec, flags: JobFlags) -> JobSpec:
    """A new job under `--preset auto`, with what its task finds in the data. For all ranks."""
    if spec.preset != AUTO or not spec.task_class.defines("choose_params"):
        return spec
    preset = preset_values(spec)
    typed = {*flags.set, *(name for name in ("steps", "batch_size") if name in flags.given())}
    params = {**spec.params, **{name: preset[name] for name in set(spec.chosen) - typed}}
    spec = dataclasses.replace(spec, params=params)
    names = typed | {name for name in preset if params[name] != preset[name]}
    everyone = Group.of_all_ranks()
    given = Constraints(
        names, everyone.size * spec.accumulate, spec.epochs, _params_at(spec.init_from)
    )
    task, skips = spec.task(trains=False), spec.on_bad_record == "skip"
    found = task.choose_params(_path_of(spec), skips, given)
    mine = {name: tuple(choice) for name, choice in found.items() if name not in names}
    # Hosts may differ in what they can download.
    choices = allgather_value(everyone, mine)[0]
    params.update({name: value for name, (value, _) in choices.items()})
    reasons = {name: reason for name, (_, reason) in choices.items()}
    # A default of the exchange follows from the number of steps.
    before, after = (
        sync.defaults(spec.sync, None if spec.epochs else steps)
        for steps in (task.params["steps"], params["steps"])
    )
    following = {
        key: after[key]
        for key in after
        if key not in typed and spec.sync_params[key] == before[key]
    }
    return dataclasses.replace(spec, chosen=reasons, sync_params={**spec.sync_params, **following})


def describe_choices(spec: JobSpec) -> Dict[str, str]:
    """The reason for each `name=value`."""
    return {f"{name}={spec.params[name]}": reason for name, reason in spec.chosen.items()}


def _params_at(checkpoint: Optional[str]) -> Optional[Params]:
    if checkpoint is None:
        return None
    folder = Path(checkpoint) if os.path.isdir(checkpoint) else Path(checkpoint).parent
    return dict((stored.read_settings(folder / stored.SETTINGS) or {}).get("params", {}))


def _path_of(spec: JobSpec) -> Optional[Path]:
    path = None if spec.data_path is None else Path(spec.data_path)
    if path and not is_address(str(spec.data_path)) and not names_something(path):
        raise UsageError(f"The job's data was at {path}, which is gone. Name it with --data.")
    return path


def open_data(spec: JobSpec, console: Optional[Console] = None) -> Data:
    path = _path_of(spec)
    is_local = path is not None and not is_address(str(spec.data_path))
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


def open_input(
    spec: JobSpec, data: Data, split: Split, epochs: Optional[int], on_skip: OnSkip
) -> Input:
    """All ranks of the split call it, in the graph that is to read it.

    `epochs` are passes over an `input_fn`. A source has no end.
    """
    if data.examples is None:
        return InputFn(spec.task(), datasets.Modes.TRAIN, split).open(epochs)
    order = Order(spec.seed, spec.params["batch_size"])
    return ExampleInput(
        data.examples.training, order, on_skip if spec.on_bad_record == "skip" else None
    )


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
            if (stored.SETTINGS in names and "lock" in names) or stored.COMPARISON in names:
                folders.clear()
                continue
            folders[:] = sorted(one for one in folders if one[0] not in "._")
            for name in sorted(names):
                file = Path(folder, name)
                if name[0] != "." and file.suffix != ".py" and file.is_file():
                    yield file
