"""Writes a checkpoint from values that were taken out of the session, while training goes on."""

import contextlib
import enum
import zlib
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Tuple

from gradwire.checkpoints.disks import JOB_FILES, Disks
from gradwire.checkpoints.own_variables import PREFIX, Values, mean_of_parts
from gradwire.checkpoints.store import Manifest
from gradwire.checkpoints.variables import Snapshot
from gradwire.collectives.group import Group
from gradwire.collectives.host import mean_of
from gradwire.compression.planning.probes import known_link
from gradwire.files import StorageError, atomic_write
from gradwire.runtime import leaving
from gradwire.runtime.failure import report

# Not worth measuring the link for.
_FEW_BYTES = 1 << 17
_FAST_BYTES_PER_SECOND = 500e6 / 8
# On a slower link, parts may travel for this share of the training time, and so long at the end.
_PAUSE_SHARE, _END_SECONDS = 0.05, 10.0


class Purpose(enum.IntEnum):
    """What a checkpoint must be good for. Each includes those before it."""

    RECOVERING = 0
    """It was due by the clock, and any later one replaces it."""
    RESUMING = 1
    """On the same hosts."""
    USING = 2
    """Its variables are the ranks' mean model."""
    MOVING = 3
    """Rank 0's directory holds all of it."""

    @classmethod
    def of(cls, manifest: Manifest) -> "Purpose":
        if manifest.is_timed:
            return cls.RECOVERING
        if manifest.is_gathered:
            return cls.MOVING
        return cls.USING if manifest.has_mean else cls.RESUMING


class Terms(NamedTuple):
    """Of one checkpoint, as rank 0 sees it."""

    purpose: Purpose
    trained_seconds: Optional[float]
    """Since the last one that was not by the clock. None once the loop has ended."""
    size: int
    """About the bytes of one rank's part."""
    time: float


def choose_transfers(disks: Disks, terms: Terms, model: Values) -> Tuple[bool, Optional[Values]]:
    """Whether the parts go to rank 0; and the ranks' mean of `model`, if all are to have it.

    All ranks call it, each with its own values.
    """
    purpose, trained_seconds, size, _ = terms
    seconds = _END_SECONDS if trained_seconds is None else _PAUSE_SHARE * trained_seconds

    def may_send(size: int) -> bool:
        if purpose is Purpose.RECOVERING:
            return size <= _FEW_BYTES
        return is_quick(disks.group, size, seconds)

    must_gather = purpose is Purpose.MOVING or not disks.can_keep_parts
    if must_gather or may_send(size * len(disks.remote_ranks)):
        return True, None if model else {}
    if purpose < Purpose.USING and not may_send(sum(each.nbytes for each in model.values())):
        return False, None
    return False, dict(zip(model, mean_of(disks.group, list(model.values()))))


def is_quick(group: Group, size: int, seconds: float) -> bool:
    if size <= _FEW_BYTES:
        return True
    rate = known_link(group).bytes_per_second
    return rate >= _FAST_BYTES_PER_SECOND or size <= seconds * rate


class Contents(NamedTuple):
    """What one rank has of a checkpoint."""

    manifest: Manifest
    """Without the digests."""
    variables: Snapshot
    part: Values
    averaged: List[str]
    """The keys of the variables whose mean over the parts is the model's."""
    means: Optional[Values]
    """As `choose_transfers` gives them."""


class Writer:
    """All ranks call it together, on one thread at a time."""

    def __init__(self, disks: Disks, keep: int) -> None:
        self._disks, self._keep = disks, keep
        self._job_files: Dict[str, bytes] = {}
        """As the other hosts have them."""

    def write(self, contents: Contents, spared: Optional[int]) -> None:
        """Rank 0's `spared` is an earlier step to keep beside the newest."""
        disks, step = self._disks, contents.manifest.step
        is_first, store = disks.group.rank == 0, disks.own
        was_saved = is_first and step in store.steps()
        try:
            digests = disks.on_all(lambda: self._write_own(contents))
            manifest = contents.manifest._replace(part_digests=digests)
            if manifest.is_gathered and disks.remote_ranks:
                disks.send(self._parts_to_send(step))
            kept, job_files = disks.on_first(lambda: self._publish(manifest, contents, spared))
        except StorageError as error:
            # On a full disk, the pieces would take the room that the next run needs.
            if is_first and not was_saved:
                store.remove([step])
            raise StorageError(
                f"{error} Step {step} is not saved, and earlier checkpoints are unharmed."
            ) from None
        if disks.keeps_copy:
            with contextlib.suppress(OSError):  # The next part will not fit either, and says so.
                for name, packed in job_files.items():
                    with atomic_write(store.directory / name) as file:
                        file.write(zlib.decompress(packed))
                has_mean = contents.means is not None
                store.write_manifest(manifest._replace(is_gathered=False, has_mean=has_mean))
        if disks.group.rank in disks.remote_ranks:
            store.keep_only(kept)

    def _write_own(self, contents: Contents) -> str:
        disks, step = self._disks, contents.manifest.step
        digest = disks.own.write_part(step, disks.group.rank, contents.part)
        if disks.keeps_copy:
            contents.variables.replacing(_by_name(contents.means)).write(disks.own.prefix(step))
        return digest

    def _parts_to_send(self, step: int) -> List[Tuple[int, Path]]:
        """All go to rank 0. If its host may be lost too, that one's parts go to another."""
        disks, rank = self._disks, self._disks.group.rank
        if rank in disks.remote_ranks:
            return [(0, path) for path in disks.own.files_of(step, rank)]
        other = disks.remote_ranks[0]
        return [(other, at) for at in disks.own.files_of(step, rank) if leaving.may_lose_hosts()]

    def _publish(
        self, manifest: Manifest, contents: Contents, spared: Optional[int]
    ) -> Tuple[List[int], Dict[str, bytes]]:
        """Returns the steps that are kept, and those of the job's files that have changed."""
        store, means = self._disks.own, contents.means
        if manifest.is_gathered and contents.averaged:
            parts = (store.read_part(manifest, rank) for rank in range(self._disks.group.size))
            means = mean_of_parts(parts, set(contents.averaged).__contains__)
        contents.variables.replacing(_by_name(means)).write(store.prefix(manifest.step))
        store.remove(store.publish(manifest, self._keep, spared))
        report(kind="saved")
        changed = {}
        for name in JOB_FILES if self._disks.remote_ranks else ():
            with contextlib.suppress(FileNotFoundError):
                content = (store.directory / name).read_bytes()
                if content != self._job_files.get(name):
                    self._job_files[name], changed[name] = content, zlib.compress(content, 1)
        return store.steps(), changed


def _by_name(values: Optional[Values]) -> Values:
    return {key[len(PREFIX) :]: value for key, value in (values or {}).items()}
