"""Saves and restores a checkpoint on all ranks together."""

import warnings
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.checkpoints import variables
from gradwire.checkpoints.store import DamagedCheckpoint, Manifest, Store, step_of
from gradwire.collectives.group import Group
from gradwire.collectives.host import HostChannel
from gradwire.compression.state import StateAccess
from gradwire.errors import DataError, GradwireWarning, TrainingError, UsageError
from gradwire.graphs import per_graph
from gradwire.pipelines.position import DataPositions

_SHARED_ERRORS = {kind.__name__: kind for kind in (DamagedCheckpoint, DataError, UsageError)}


class Checkpointer:
    """Built last in the default graph. Every rank calls its methods, in the same order."""

    def __init__(self, directory: Path, keep: int) -> None:
        self._store = Store(directory)
        self._keep = keep
        self._group = Group()
        self._channel = HostChannel(self._group)
        self._shared = variables.SharedVariables(self._channel)
        self._iterators = variables.take_iterators()
        self._state = StateAccess()
        self._restored = per_graph(DataPositions).hold()

    def save(self, session: tf.Session, step: int) -> None:
        store, rank = self._store, self._group.rank
        self._shared.average_moving_statistics(session)
        self._shared.agree_on_positions(session)

        def write_part() -> str:
            digest = store.write_part(step, rank, self._state.get(session))
            self._iterators.save(session, store.input_prefix(step, rank))
            return digest

        def publish() -> List[int]:
            self._shared.save(session, store.prefix(step))
            return store.publish(Manifest(step, digests), self._keep)

        digests = self._on_all(session, write_part)
        store.remove(self._on_first(session, publish))

    def restore(self, session: tf.Session) -> bool:
        """Restores the newest whole checkpoint, if there is any. Ranks get rank 0's variables."""
        self._shared.forget_positions(session)
        steps, plain = self._on_first(
            session, lambda: (self._store.steps(), self._store.plain_checkpoint())
        )
        if plain is not None and (not steps or step_of(plain) > steps[0]):
            self._on_first(session, lambda: self._shared.restore(session, plain))
            if self._state.names:
                self._warn(f"{plain} holds no per-rank state, so residuals start from zero.")
        elif steps:
            self._restore_newest_whole(session, steps)
        self._shared.broadcast(session)
        self._restored.set()
        return bool(steps) or plain is not None

    def _restore_newest_whole(self, session: tf.Session, steps: List[int]) -> None:
        problems = []
        for step in steps:
            try:
                self._restore_step(session, step)
            except DamagedCheckpoint as error:
                problems.append(str(error))
                continue
            for problem in problems:
                self._warn(f"{problem}. Resuming from step {step} instead.")
            return
        raise DataError(
            f"No checkpoint in {self._store.directory} is whole: {'; '.join(problems)}. "
            "To start again, use another directory."
        )

    def _restore_step(self, session: tf.Session, step: int) -> None:
        store, group = self._store, self._group
        manifest = Manifest(*self._on_first(session, lambda: store.read_manifest(step)))
        same_ranks = len(manifest.part_digests) == group.size

        def read() -> List[str]:
            if same_ranks:
                values = store.read_part(manifest, group.rank)
            else:
                values = _mean_of_parts(store, manifest)
            if group.rank == 0:
                self._shared.restore(session, store.prefix(step))
            input_prefix = store.input_prefix(step, group.rank)
            if same_ranks and Path(f"{input_prefix}.index").exists():
                self._iterators.restore(session, input_prefix)
            self._state.set(session, values)
            return sorted(set(values) - set(self._state.names))

        unused = self._on_all(session, read)[0]
        if unused:
            self._warn(
                f"{store.prefix(step)} holds per-rank state that this graph has no use for "
                f"({unused[0]}, {len(unused)} in all). It is dropped. Has the memory changed?"
            )

    def _on_all(self, session: tf.Session, action: Callable[[], Any]) -> List[Any]:
        """Every rank's result of `action`. If it fails on one rank, it raises on all."""
        try:
            outcome = [None, action()]
        except UsageError as error:
            outcome = [type(error).__name__, str(error)]
        except (OSError, tf.errors.OpError) as error:
            cause = getattr(error, "strerror", None) or getattr(error, "message", "").split("\n")[0]
            outcome = ["", f"Rank {self._group.rank} cannot use {self._store.directory}: {cause}."]
        outcomes = self._channel.allgather(session, outcome)
        for kind, message in outcomes:
            if kind is not None:
                raise _SHARED_ERRORS.get(kind, TrainingError)(message)
        return [result for _, result in outcomes]

    def _on_first(self, session: tf.Session, action: Callable[[], Any]) -> Any:
        return self._on_all(session, action if self._group.rank == 0 else lambda: None)[0]

    def _warn(self, message: str) -> None:
        if self._group.rank == 0:
            warnings.warn(message, GradwireWarning, stacklevel=2)


def _mean_of_parts(store: Store, manifest: Manifest) -> Dict[str, np.ndarray]:
    """With another number of ranks each gets the mean, so the update still owed is unchanged."""
    ranks = len(manifest.part_digests)
    totals: Dict[str, Any] = {}
    types: Dict[str, Optional[np.dtype]] = {}
    for rank in range(ranks):
        for name, value in store.read_part(manifest, rank).items():
            totals[name] = totals.get(name, 0) + value.astype(np.float64)
            types[name] = value.dtype
    return {name: np.asarray(total / ranks).astype(types[name]) for name, total in totals.items()}
