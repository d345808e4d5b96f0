"""Where a job's checkpoints lie. Rank 0's directory decides what counts.

A remote rank does not see that directory. Its host keeps a copy of the job in `remote/<host>/` of
its own: the variables, the parts of its ranks, and the files that describe the job.
"""

import contextlib
import os
import socket
import tempfile
from pathlib import Path
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple, TypeVar, cast

import tensorflow.compat.v1 as tf

from gradwire.checkpoints import file_transfer, lock
from gradwire.checkpoints.aliases import cause_of
from gradwire.checkpoints.store import DamagedCheckpoint, Manifest, Store, step_of
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import DataError, GradwireError, UsageError, tell, warn
from gradwire.files import StorageError
from gradwire.runtime import leaving

JOB_FILES = ("settings.json", "history.json", "runs.json", "tune.json")
"""What a command needs beside a checkpoint to go on from it."""

_COPIES, _EARLIER = "remote", "earlier"
# Not the usual name, since a checkpoint may be written while training gathers other values.
_GATHER = "gradwire_checkpoint"
_SHARED_ERRORS = (DamagedCheckpoint, DataError, UsageError, StorageError)
"""A rank's error is raised on all as the first of these that it is."""

T = TypeVar("T")


def copy_in(directory: Path) -> Store:
    """This host's."""
    return Store(directory / _COPIES / socket.gethostname())


def stores_in(directory: Path) -> List[Store]:
    """The directory itself comes first. Copies may also have been brought from other hosts."""
    return list(map(Store, [directory, *sorted(directory.glob(f"{_COPIES}/*/"))]))


def on_all(group: Group, directory: Path, action: Callable[[], T]) -> List[T]:
    """Every rank's result of `action`. If it fails on one rank, it raises on all."""
    try:
        result: object = action()
    except _SHARED_ERRORS as error:
        result = next(kind(str(error)) for kind in _SHARED_ERRORS if isinstance(error, kind))
    except (OSError, tf.errors.OpError) as error:
        result = StorageError(f"Rank {group.rank} cannot use {directory}: {cause_of(error)}.")
    results = allgather_value(group, result, _GATHER)
    for each in results:
        if isinstance(each, GradwireError):
            raise each
    return cast(List[T], results)


class Disks:
    """A job's directory as the ranks see it. All make one, and call its methods, together."""

    def __init__(self, group: Group, directory: Path) -> None:
        self.group, self.directory = group, directory
        self.remote_ranks = file_transfer.remote_ranks(group, directory)
        self.own = copy_in(directory) if group.rank in self.remote_ranks else Store(directory)
        """Where this rank writes."""
        self._temporary = None
        if group.rank in self.remote_ranks and not _can_write(self.own.directory):
            self._temporary = tempfile.TemporaryDirectory(prefix="gradwire-")
            self.own = Store(Path(self._temporary.name))
        mine = socket.gethostname(), self.own.directory, bool(self._temporary)
        everyone = allgather_value(group, mine, _GATHER)
        self.hosts = [host for host, _, _ in everyone]
        self.first = Store(everyone[0][1])
        """As rank 0 names it."""
        self.can_keep_parts = not any(is_temporary for _, _, is_temporary in everyone)
        is_first_of_host = group.rank == everyone.index(mine)
        self.keeps_copy = group.rank in self.remote_ranks and is_first_of_host
        """Whether this rank writes what its host's ranks have in common."""

    def on_all(self, action: Callable[[], T]) -> List[T]:
        return on_all(self.group, self.own.directory, action)

    def on_first(self, action: Callable[[], T]) -> T:
        return cast(T, self.on_all(lambda: action() if self.group.rank == 0 else None)[0])

    def warn(self, message: str) -> None:
        """Once for the job."""
        if self.group.rank == 0:
            warn(message)

    def set_aside_other_jobs(self, job: str) -> None:
        """An empty first disk may have been cleared or lost, so a copy may be all that is left."""

        def set_aside() -> Optional[str]:
            other = self.own.job() if self.keeps_copy else None
            if other in (None, job):
                return None
            (self.directory / _EARLIER).mkdir(exist_ok=True)
            kept = tempfile.mkdtemp(
                prefix=f"{socket.gethostname()}-", dir=self.directory / _EARLIER
            )
            self.own.directory.replace(kept)
            self.own.directory.mkdir()
            return f"{socket.gethostname()} had a copy of an earlier job, which is now in {kept}."

        notes = self.on_all(set_aside) if self.remote_ranks else []
        for note in filter(None, notes if self.group.rank == 0 else []):
            tell(f"gradwire: {note} Delete it if you do not need it.")

    def send(self, files: Sequence[Tuple[int, Path]], into: Optional[Store] = None) -> None:
        """Each file goes to its rank, by default into that one's own store."""
        self.on_all(lambda: file_transfer.send(self.group, files, (into or self.own).directory))

    def collect_parts(self, manifest: Manifest) -> List[int]:
        """Brings all parts to rank 0. Returns the ranks whose parts no host of this job has."""
        ranks, stores = range(len(manifest.part_digests)), stores_in(self.directory)
        at_home = self.on_first(lambda: [at for at in ranks if self.own.has_part(manifest, at)])
        wanted = [rank for rank in ranks if rank not in at_home]
        found = {rank: at for rank in wanted for at in stores if at.has_part(manifest, rank)}
        holders: Dict[int, int] = {}
        for holder, held in enumerate(allgather_value(self.group, list(found), _GATHER)):
            holders = {**dict.fromkeys(held, holder), **holders}
        mine = [rank for rank, holder in holders.items() if holder == self.group.rank]
        self.send([(0, path) for at in mine for path in found[at].files_of(manifest.step, at)])
        return [rank for rank in wanted if rank not in holders]


def _can_write(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


class _Found(NamedTuple):
    """The newest checkpoint of one store."""

    rank: int
    host: str
    folder: Path
    is_copy: bool
    manifest: Manifest


def catch_up(group: Group, directory: Path) -> None:
    """Brings the job into rank 0's directory, if it has gone further under another first host.

    All ranks call it.
    """
    host, mine, stores = socket.gethostname(), [], stores_in(directory)
    for store in stores:
        with contextlib.suppress(DataError, OSError, IndexError):
            manifest = store.read_manifest(store.steps()[0])
            mine.append(_Found(group.rank, host, store.directory, store is not stores[0], manifest))

    def look() -> Tuple[str, Optional[int], List[_Found]]:
        plain = stores[0].plain_checkpoint() if group.rank == 0 else None
        steps = [*stores[0].steps(), *([step_of(plain)] if plain else [])]
        return host, max(steps, default=None), mine

    everyone = on_all(group, directory, look)
    first_host, reached, _ = everyone[0]
    source = _further_copy([each for *_, found in everyone for each in found], first_host, reached)
    if source is None:
        return
    files: List[Path] = []
    if group.rank == source.rank:
        store = Store(source.folder)
        later = [step for step in store.steps() if reached is None or step > reached]
        files = [*(source.folder / name for name in JOB_FILES), *store.manifests_last(later)]
    held: List[Optional[lock.Lock]] = []
    on_all(group, directory, lambda: held.append(None if group.rank else lock.acquire(directory)))
    outgoing = [(0, path) for path in files]
    on_all(group, directory, lambda: file_transfer.send(group, outgoing, directory))
    if group.rank == 0:
        stores[0].list_for_tensorflow(stores[0].steps())
        tell(
            f"gradwire: going on from step {source.manifest.step}, which {source.host} has kept in "
            f"{source.folder}. To start anew, use another directory."
        )


def _further_copy(found: List[_Found], first_host: str, reached: Optional[int]) -> Optional[_Found]:
    """`reached` is the step of the first host's newest checkpoint."""

    def is_news(each: _Found) -> bool:
        """What the first host has written itself, and no longer has, the user may have deleted."""
        was_first = first_host in each.manifest.hosts[:1]
        is_replaced = reached is None and (each.rank == 0 or leaving.may_lose_hosts())
        return (is_replaced or not was_first) and (reached is None or each.manifest.step > reached)

    if reached is None:  # Another host's own directory may hold any job.
        known = [each for each in found if each.is_copy and is_news(each)]
    else:
        known = [each for each in found if each.rank == 0 and not each.is_copy]
    jobs = {each.manifest.job for each in known} - {None}
    copies = [each for each in found if each.manifest.job in jobs and is_news(each)]
    copies.sort(key=lambda each: (-each.manifest.time, each.rank))
    return copies[0] if copies else None
