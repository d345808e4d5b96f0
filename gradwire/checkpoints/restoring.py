"""Finds the newest whole checkpoint, and gives each rank its part or the mean of all parts."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import List, NamedTuple, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.checkpoints.disks import Disks
from gradwire.checkpoints.inputs import SavedInput
from gradwire.checkpoints.own_variables import PREFIX, Values, mean_of_parts
from gradwire.checkpoints.store import DamagedCheckpoint, Manifest, Store
from gradwire.checkpoints.variables import SharedVariables
from gradwire.collectives.host import allgather_value
from gradwire.compression.engine.state import StateAccess
from gradwire.errors import DataError, GradwireError
from gradwire.rank_state import CORRECTION, IN_FLIGHT, STEPS
from gradwire.runtime import leaving


class Restored(NamedTuple):
    manifest: Manifest
    own_variables: Values
    """They must wait until the others are broadcast."""
    lost_parts: List[int]


class Restorer(NamedTuple):
    """All ranks call it together."""

    disks: Disks
    session: tf.Session
    shared: SharedVariables
    slots: StateAccess
    inputs: SavedInput
    averaged: Sequence[str]
    """The keys of the variables of which other ranks than the saved ones get the mean."""

    def newest_whole(self, steps: List[int], unfinished: List[int]) -> Restored:
        store = self.disks.first
        problems = [
            f"{store.prefix(step)} was cut off while it was written"
            for step in unfinished
            if step > steps[0]
        ]
        for step in steps:
            try:
                restored = self._restore(step)
            except DamagedCheckpoint as error:
                problems.append(str(error))
                continue
            for problem in problems:
                self.disks.warn(f"{problem}. Resuming from step {step} instead.")
            if problems:
                self.disks.on_first(functools.partial(store.fall_back_to, step))
            return restored
        raise DataError(
            f"No checkpoint in {store.directory} is whole: {'; '.join(problems)}. "
            "To start again, use another directory."
        )

    def _restore(self, step: int) -> Restored:
        disks, store = self.disks, self.disks.first
        manifest = disks.on_first(lambda: store.read_manifest(step))

        def read_variables() -> None:
            if disks.group.rank == 0:
                self.shared.restore(self.session, store.prefix(step), manifest.is_renamed)
                return
            # Only what then differs from rank 0's is broadcast.
            with contextlib.suppress(GradwireError, OSError):
                self.shared.restore(self.session, disks.own.prefix(step), manifest.is_renamed)

        disks.on_all(read_variables)
        values, lost = self._read_parts(manifest)
        own = {name: values.pop(name) for name in list(values) if name.startswith(PREFIX)}
        disks.on_all(functools.partial(self.slots.set, self.session, values))
        unused = sorted(set(values) - set(self.slots.names))
        if unused:
            self.disks.warn(
                f"{store.prefix(step)} holds per-rank state that this graph has no use for "
                f"({unused[0]}, {len(unused)} in all). It is dropped. Has the memory changed?"
            )
        return Restored(manifest, own, lost)

    def _read_parts(self, manifest: Manifest) -> Tuple[Values, List[int]]:
        """This rank's state, and the ranks whose parts are lost."""
        disks, rank = self.disks, self.disks.group.rank
        is_same_size = len(manifest.part_digests) == disks.group.size
        have = disks.on_all(lambda: is_same_size and disks.own.has_part(manifest, rank))
        lost = [] if all(have) else self._collect(manifest)
        if not is_same_size or lost:
            return self._read_mean(manifest, lost), lost
        if not all(have):
            lacking = [to for to in disks.remote_ranks if not have[to] and rank == 0]
            disks.send([(to, at) for to in lacking for at in disks.own.files_of(manifest.step, to)])
        values: Values = {}

        def read() -> None:
            values.update(disks.own.read_part(manifest, rank))
            prefix = disks.own.input_prefix(manifest.step, rank)
            if Path(f"{prefix}.index").exists():
                self.inputs.restore(self.session, prefix)

        disks.on_all(read)
        if self._can_all_go_on_from(values):
            return values, []
        return self._read_mean(manifest, self._collect(manifest)), []

    def _collect(self, manifest: Manifest) -> List[int]:
        """As `Disks.collect_parts`, but raises unless the job may go on without the others."""
        store, lost = self.disks.first, self.disks.collect_parts(manifest)
        if not lost:
            return []
        host = None if manifest.is_gathered else manifest.hosts[lost[0]]
        may_be_lost = host is not None and leaving.may_lose_hosts()
        if may_be_lost and len(lost) < len(manifest.part_digests):
            hosts = ", ".join(sorted({str(manifest.hosts[rank]) for rank in lost}))
            self.disks.warn(
                f"What rank {', '.join(map(str, lost))} had not sent by step {manifest.step} is "
                f"lost with {hosts}. The job goes on without that."
            )
            return lost
        if host is None or (lost[0], host) == (0, self.disks.hosts[0]):
            self.disks.on_first(lambda: store.read_part(manifest, lost[0]))  # It names the fault.
        whose = f"Rank {lost[0]}'s part of {store.prefix(manifest.step)} has stayed on {host}"
        if manifest.is_timed:
            raise DamagedCheckpoint(f"{whose}, and no host of this job has it")
        raise DataError(
            f"{whose}, and no host of this job has it. Run on that host too, or copy its "
            f"{store.directory / 'remote'} to the same place here. To go on without what that "
            "rank had not sent, give --min-hosts."
        )

    def _can_all_go_on_from(self, values: Values) -> bool:
        """Not if they have stopped at different steps, or with the messages of another delay."""
        counts = {name: list(values[name]) for name in values if name.endswith(f"/{STEPS}")}
        in_flight = {name for name in values if name.endswith(IN_FLIGHT)}
        mine = counts, in_flight.issubset(self.slots.names)
        return all(each == (counts, True) for each in allgather_value(self.disks.group, mine))

    def _read_mean(self, manifest: Manifest, lost: List[int]) -> Values:
        """Each rank gets the mean of the parts, so the update that is still owed is the same.

        What was in flight is dropped: the mean of the ranks' anchors has it already. So are the
        corrections, which add up to 0 only as long as none is lost.
        """
        disks, step, count = self.disks, manifest.step, len(manifest.part_digests)
        averaged = set(self.averaged)

        def is_wanted(name: str) -> bool:
            if name.startswith(PREFIX):
                return name in averaged
            return not name.endswith((IN_FLIGHT, CORRECTION))

        def write_mean(store: Store) -> str:
            ranks = [rank for rank in range(count) if rank not in lost]
            mean = mean_of_parts((disks.own.read_part(manifest, at) for at in ranks), is_wanted)
            for name in [name for name in mean if lost and "/residual" in name]:
                mean[name] *= len(ranks) / count  # The others' are not to count for more.
            return store.write_part(step, 0, mean)

        with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
            store = Store(Path(folder))
            digest = disks.on_first(functools.partial(write_mean, store))
            others = range(1, disks.group.size)
            disks.send([(to, path) for to in others for path in store.files_of(step, 0)], store)
            return store.read_part(Manifest(step, [digest]), 0)
