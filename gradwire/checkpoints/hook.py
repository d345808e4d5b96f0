"""The hook that gives a user's own job exact checkpoints."""

import os
from pathlib import Path
from typing import Any, Optional, Sequence, Union

import tensorflow.compat.v1 as tf

from gradwire.checkpoints.checkpointer import Checkpointer
from gradwire.checkpoints.session_guards import (
    AllRanksHook,
    refuse_second_saver,
    refuse_second_session,
)
from gradwire.checkpoints.store import member_directory
from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.collectives.stop_vote import StopVote
from gradwire.compression import arguments
from gradwire.errors import UsageError
from gradwire.graphs import per_graph


class RankCheckpointHook(AllRanksHook, tf.train.CheckpointSaverHook):
    """Saves and restores the variables and every rank's own state, such as its residuals.

    Give one to every rank, first among the hooks, in `MonitoredTrainingSession` or
    `Estimator.train`. When the session starts it restores the newest whole checkpoint, and
    broadcasts rank 0's variables. When any rank leaves its loop, all stop at that step and save.

    Args:
        checkpoint_dir: the same directory on every rank. A member of an ensemble uses the folder
            `member-<rank>` in it.
        save_steps: how many global steps lie between checkpoints.
        last_step: where to stop. Unlike `StopAtStepHook`, a finished job takes no further step.
        keep: how many checkpoints to keep.
        listeners: `CheckpointSaverListener`s. They run on rank 0, and one that asks to stop stops
            all ranks.
    """

    # Estimator adds a saver of its own unless it finds a CheckpointSaverHook. None of the base
    # class's work is used.
    def __init__(
        self,
        checkpoint_dir: Union[str, "os.PathLike[str]"],
        save_steps: int = 1000,
        last_step: Optional[int] = None,
        keep: int = 3,
        listeners: Optional[Sequence[tf.train.CheckpointSaverListener]] = None,
    ) -> None:
        if not checkpoint_dir:
            raise UsageError(
                "RankCheckpointHook needs checkpoint_dir on every rank, not only on 0."
            )
        AllRanksHook.__init__(self)
        self._directory = Path(checkpoint_dir)
        self._save_steps = arguments.count("save_steps", save_steps)
        self._keep = arguments.count("keep", keep)
        self._last_step = last_step
        self._listeners = list(listeners or [])

    def begin(self) -> None:
        self._global_step = tf.train.get_global_step()
        if self._global_step is None:
            raise UsageError(
                "RankCheckpointHook names checkpoints by the global step. Pass "
                "tf.train.get_or_create_global_step() to minimize or apply_gradients."
            )
        directory = self._directory
        if roles.is_ensemble():
            directory = member_directory(directory, Group.of_compute_ranks().rank)
        refuse_second_saver(directory)
        self._vote = per_graph(StopVote)
        self._checkpointer = Checkpointer(directory, self._keep)
        self._own_listeners = self._listeners if Group().rank == 0 else []
        self._has_session = False
        for listener in self._own_listeners:
            listener.begin()

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        refuse_second_session(self._has_session)
        self._has_session = True
        self._vote.start(session)
        restored = self._checkpointer.restore(session)
        self._previous_step = self._step(session)
        self._saved_step = self._previous_step if restored else None
        if self._is_finished(self._previous_step):
            coord.request_stop()

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        return None

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        # Read afresh: a value fetched with the step may be from before its increment.
        step = self._step(run_context.session)
        is_due = step // self._save_steps > self._previous_step // self._save_steps
        self._previous_step = step
        if (is_due and self._save(run_context.session, step)) or self._is_finished(step):
            run_context.request_stop()

    def end(self, session: tf.Session) -> None:
        self._vote.finish(session)
        step = self._step(session)
        if step != self._saved_step:
            self._save(session, step)
        for listener in self._own_listeners:
            listener.end(session, step)

    def _step(self, session: tf.Session) -> int:
        return int(session.run(self._global_step))

    def _is_finished(self, step: int) -> bool:
        return self._last_step is not None and step >= self._last_step

    def _save(self, session: tf.Session, step: int) -> bool:
        """Returns whether a listener asks to stop."""
        for listener in self._own_listeners:
            listener.before_save(session, step)
        self._checkpointer.save(session, step)
        self._saved_step = step
        answers = [listener.after_save(session, step) for listener in self._own_listeners]
        return any(answers)
