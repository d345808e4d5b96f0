"""The model directory of a training job. Rank 0's is the one that counts, on any host."""

import contextlib
import tempfile
from pathlib import Path
from typing import Iterator, NamedTuple, Optional

from gradwire import ownership
from gradwire.checkpoints import disks, file_transfer, lock
from gradwire.checkpoints.store import Store
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import UsageError
from gradwire.jobs import record, stored
from gradwire.jobs.console import LOG_NAME
from gradwire.jobs.ensemble import Ensemble
from gradwire.jobs.request import JobFlags
from gradwire.jobs.spec import JobSpec
from gradwire.training import history

_WRITTEN_FILES = (history.FILE_NAME, record.FILE_NAME, stored.RESULT, stored.REPORT, LOG_NAME)


class Claim:
    """Keeps other jobs out of a folder, from before it is read, for as long as the claim is kept.

    All ranks make one, and rank 0 holds the lock. A folder that is not there yet is made only by
    `take`, so a job that is refused leaves none.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._is_first = Group.of_all_ranks().rank == 0
        self._is_new = not directory.is_dir()
        self._lock = lock.acquire(directory) if self._is_first and not self._is_new else None

    def take(self) -> None:
        if self._is_first and self._is_new:
            self._lock, self._is_new = lock.acquire(self._directory), False
            if any(self._directory.glob("*.json")):
                raise UsageError(
                    f"Another job has used {self._directory} since this one started. Choose "
                    "another --model-dir, or run the command again to go on from that job."
                )


class FolderContents(NamedTuple):
    """What a job finds in its folder. Without a checkpoint, the settings are only defaults."""

    has_checkpoint: bool
    spec: Optional[JobSpec]
    ensemble: Optional[Ensemble]


def read_on_all_ranks(model_dir: Path, flags: JobFlags) -> FolderContents:
    everyone = Group.of_all_ranks()
    mine = read(model_dir, flags) if everyone.rank == 0 else FolderContents(False, None, None)
    return allgather_value(everyone, mine)[0]


def read(model_dir: Path, flags: JobFlags) -> FolderContents:
    if (model_dir / stored.COMPARISON).exists():
        raise UsageError(
            f"{model_dir} holds a comparison. Each compressor's job is a folder in it."
        )
    ensemble = Ensemble.load(model_dir)
    members = [model_dir] if ensemble is None else ensemble.directories(model_dir)
    # A later release's files are refused now, before any of them is replaced.
    for directory in {model_dir, *members}:
        history.History(directory, 0)
        record.read(directory)
        stored.read_result(directory)
        Store(directory).require_known_version()
    has_checkpoint = any(store.steps() or store.plain_checkpoint() for store in map(Store, members))
    names = [*_WRITTEN_FILES, *([] if has_checkpoint else ["checkpoint"])]
    for directory in {model_dir, *members}:
        ownership.require_own(directory, names)
        if not has_checkpoint and Store(directory).foreign_steps():
            raise UsageError(
                f"{directory} holds checkpoints that gradwire did not write, and would replace. "
                "Choose another --model-dir; --init-from takes the weights of one."
            )
    has_settings = (model_dir / stored.SETTINGS).exists()
    return FolderContents(
        has_checkpoint, JobSpec.load(model_dir, flags) if has_settings else None, ensemble
    )


def save(model_dir: Path, spec: JobSpec, ensemble: Optional[Ensemble]) -> None:
    spec.save(model_dir)
    if ensemble is not None:
        ensemble.save(model_dir)
    elif (model_dir / stored.ENSEMBLE).exists():  # Left by a job that never saved anything.
        (model_dir / stored.ENSEMBLE).unlink()


def require_shared(model_dir: Path) -> None:
    """All ranks call it."""
    outsiders = file_transfer.remote_ranks(Group.of_all_ranks(), model_dir)
    if outsiders:
        raise UsageError(
            f"Each member of an ensemble writes to {model_dir} by itself, and rank {outsiders[0]} "
            "does not see the one that rank 0 does. Put --model-dir on a shared file system."
        )


@contextlib.contextmanager
def with_weights(model_dir: Path, step: int) -> Iterator[Path]:
    """A directory or a checkpoint in which this compute rank can read the variables of `step`."""
    group, store = Group.of_compute_ranks(), Store(model_dir)
    outsiders = file_transfer.remote_ranks(group, model_dir)
    if outsiders:
        allgather_value(group, None)  # One rank of each host has been writing its copy.
        own = disks.copy_in(model_dir) if group.rank in outsiders else store
        manifests = allgather_value(group, own.describe(step))
        if all(each.has_mean and each.time == manifests[0].time != 0 for each in manifests):
            yield Path(own.prefix(step)) if group.rank in outsiders else model_dir
            return
    files = store.model_files(step) if group.rank == 0 else []
    with contextlib.ExitStack() as stack:
        if group.rank in outsiders:
            model_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gradwire-")))
        file_transfer.send(group, [(to, path) for to in outsiders for path in files], model_dir)
        yield model_dir
