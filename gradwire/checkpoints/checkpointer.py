"""Saves and restores a graph's variables and each rank's own state, on all ranks together."""

import functools
import os
import time
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Callable, List, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.checkpoints import lock, own_variables, variables
from gradwire.checkpoints.disks import Disks, catch_up, on_all
from gradwire.checkpoints.inputs import SaveableIterators, SavedInput
from gradwire.checkpoints.own_variables import Values
from gradwire.checkpoints.restoring import Restored, Restorer
from gradwire.checkpoints.store import Manifest, Store, step_of
from gradwire.checkpoints.writing import Contents, Purpose, Terms, Writer, choose_transfers
from gradwire.collectives import mailbox
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value, in_the_background
from gradwire.compression.engine.state import StateAccess
from gradwire.graphs import allow_bare_runs
from gradwire.rank_state import RankState
from gradwire.runtime.environment import release_freed_memory

_USUAL_BYTES_PER_SECOND = 300e6


class Checkpointer:
    """Built last in the default graph. Every rank calls its methods, in the same order."""

    has_been_used = False
    """In this process."""

    def __init__(
        self,
        directory: Path,
        state: RankState,
        group: Group,
        keep: int = 3,
        inputs: Optional[SavedInput] = None,
        saver: Optional[tf.train.Saver] = None,
        listeners: Sequence[tf.train.CheckpointSaverListener] = (),
        is_watched: bool = True,
    ) -> None:
        """
        Args:
            inputs: stands in for the graph's saveable iterators.
            saver: the model's own, which names the variables.
            listeners: they run on rank 0.
            is_watched: whether the user's code may read a checkpoint right after the step at which
                it is due. Only those by the clock are then written beside training.
        """
        Checkpointer.has_been_used = True
        allow_bare_runs()
        self.state, self.group = state, group
        self.is_told_to_stop = False
        """By a listener. All ranks know it once `save` returns."""
        self.serves = Purpose.MOVING
        """What the checkpoint that was saved or restored last is good for."""
        self.restored: Optional[Restored] = None
        self._directory, self._keep, self._is_watched = directory, keep, is_watched
        self._shared = variables.SharedVariables(group, state.positions, saver)
        self.cost_seconds = self._shared.size / _USUAL_BYTES_PER_SECOND
        """What a checkpoint takes from training: the pause, and the processor time of writing."""
        self._own = own_variables.OwnVariables(group, state)
        self._iterators = SaveableIterators()
        self._inputs = inputs or self._iterators
        self._slots = StateAccess(state)
        self._input_hold = state.hold_input()
        self._restored_values: Values = {}
        self._writing: Optional["Future[None]"] = None
        self._has_written = False
        self._lock: Optional[lock.Lock] = None
        self._listeners = list(listeners) if group.rank == 0 else []
        for listener in self._listeners:
            listener.begin()

    def restore(
        self,
        session: tf.Session,
        initialize: Callable[[], object] = lambda: None,
        load_first: Callable[[], object] = lambda: None,
    ) -> bool:
        """Takes the directory, and restores its newest whole checkpoint if there is any.

        If there is none, all ranks call `initialize`, rank 0 calls `load_first`, and then all get
        rank 0's variables.
        """
        group, store = self.group, Store(self._directory)

        def look() -> Tuple[List[int], Optional[str], List[int], str]:
            if group.rank > 0:
                return [], None, [], ""
            self._lock = lock.acquire(store.directory)
            job = store.job() or os.urandom(8).hex()
            return store.steps(), store.plain_checkpoint(), store.unfinished_steps(), job

        self._shared.forget_positions(session)
        catch_up(group, store.directory)
        steps, plain, unfinished, self._job = on_all(group, store.directory, look)[0]
        self._disks = disks = Disks(group, store.directory)
        disks.set_aside_other_jobs(self._job)
        self._writer = Writer(disks, self._keep)
        own: Values = {}
        if plain is not None and (not steps or step_of(plain) > steps[0]):
            disks.on_first(functools.partial(self._shared.restore, session, plain))
            if self._slots.names:
                self._disks.warn(f"{plain} holds no per-rank state, so residuals start from zero.")
        elif steps:
            parts = self._shared, self._slots, self._inputs, self._own.averaged
            restored = Restorer(disks, session, *parts).newest_whole(steps, unfinished)
            own, self.restored = restored.own_variables, restored._replace(own_variables={})
            self.serves = Purpose.of(restored.manifest)
        else:
            initialize()
            disks.on_first(load_first)
        self._restored_values = own
        self.realign(session)
        self._input_hold.set()
        self._saved_at = time.monotonic()
        self.state.announce_restore(session)
        return bool(steps) or plain is not None

    def realign(self, session: tf.Session) -> None:
        """Also once hooks have seen the session, which may have changed variables on some ranks."""
        self._shared.broadcast(session, self._restored_values)
        self._own.set(session, self._restored_values)

    def warn_of_inexact_input(self) -> None:
        """For a job that goes on from a checkpoint."""
        for reason in self._iterators.inexact_resume():
            self._disks.warn(reason)

    def release(self) -> None:
        """Lets another job have the directory."""
        if self._writing:
            wait([self._writing])
        self._lock = None

    def save(
        self,
        session: tf.Session,
        step: int,
        purpose: Purpose = Purpose.USING,
        has_ended: bool = True,
        spared: Optional[int] = None,
    ) -> None:
        """Rank 0's `spared` is an earlier step to keep beside the newest."""
        self.await_writing()
        started, is_timed = time.perf_counter(), purpose is Purpose.RECOVERING
        listeners = [] if is_timed else self._listeners
        for listener in listeners:
            listener.before_save(session, step)
        if listeners:  # One may well evaluate the checkpoint.
            purpose = max(purpose, Purpose.USING)
        contents, purpose, has_listeners = self._take(session, step, purpose, has_ended, listeners)
        self.serves, paused = Purpose.of(contents.manifest), time.perf_counter() - started

        def write() -> None:
            begun = time.thread_time()
            self._writer.write(contents, spared)
            if is_timed and self._has_written:  # The first pays for setting up.
                self.cost_seconds = paused + time.thread_time() - begun
            self._has_written = True

        is_awaited = purpose >= (Purpose.RESUMING if self._is_watched else Purpose.USING)
        if has_ended or is_awaited or (self.group.size > 1 and not mailbox.current()):
            write()
            del contents
            release_freed_memory()
        else:
            self._writing = in_the_background(write)
        if has_listeners:
            answers = [bool(listener.after_save(session, step)) for listener in listeners]
            self.is_told_to_stop |= any(allgather_value(self.group, any(answers)))
        if not is_timed:
            self._saved_at = time.monotonic()

    @property
    def is_writing(self) -> bool:
        """Raises the error of a checkpoint that has failed beside training."""
        if self._writing and self._writing.done():
            self.await_writing()
        return self._writing is not None

    def await_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def end(self, session: tf.Session, step: int) -> None:
        """After the last checkpoint."""
        for listener in self._listeners:
            listener.end(session, step)

    def _take(
        self,
        session: tf.Session,
        step: int,
        purpose: Purpose,
        has_ended: bool,
        listeners: Sequence[object],
    ) -> Tuple[Contents, Purpose, bool]:
        """Also returns rank 0's purpose, and whether it has listeners."""
        disks, self._restored_values = self._disks, {}
        snapshot = self._shared.snapshot(session)
        differing = self._own.find_differing(snapshot.variables)
        drift = self._own.describe_drift(differing)
        if drift is not None:
            self._disks.warn(
                f"The replicas have drifted apart: at step {step}, {drift}. The checkpoint holds "
                "rank 0's. Does every update go through the distributed optimizer?"
            )
        own = self._own.get(snapshot.variables, differing)
        part = {**self._slots.get(session), **own}
        trained_seconds = None if has_ended else time.monotonic() - self._saved_at
        size = sum(each.nbytes for each in part.values())
        terms = Terms(purpose, trained_seconds, size, time.time())

        def save_input() -> Tuple[List[int], Terms, bool]:
            """Each gather costs half a round trip, so one tells all that the ranks must know."""
            self._inputs.save(session, disks.own.input_prefix(step, self.group.rank))
            return self._shared.positions(snapshot), terms, bool(listeners)

        positions, (terms, *_), has_listeners = zip(*disks.on_all(save_input))
        model = {key: own[key] for key in self._own.mean_keys(differing, with_slots=False)}
        is_gathered, means = choose_transfers(disks, terms, model)
        manifest = Manifest(
            step,
            part_digests=[],
            is_renamed=bool(self._shared.names),
            hosts=disks.hosts,
            has_mean=is_gathered or means is not None,
            is_gathered=is_gathered,
            is_timed=terms.purpose is Purpose.RECOVERING,
            job=self._job,
            time=terms.time,
        )
        snapshot = self._shared.at_the_earliest(snapshot, step, positions)
        contents = Contents(manifest, snapshot, part, self._own.mean_keys(differing), means)
        return contents, terms.purpose, any(has_listeners)
