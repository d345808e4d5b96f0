"""The hook that gives a user's own job exact checkpoints."""

import contextlib
import functools
import numbers
import os
from pathlib import Path
from typing import Optional, Sequence, Union

import tensorflow.compat.v1 as tf

from gradwire import arguments, compat
from gradwire.checkpoints.checkpointer import Checkpointer
from gradwire.checkpoints.session_guards import (
    AllRanksHook,
    keep_events_apart,
    refuse_second_saver,
    refuse_second_session,
    warn_of_misread_model_dir,
)
from gradwire.checkpoints.stopper import Intervals, stopper_for
from gradwire.checkpoints.store import member_directory
from gradwire.checkpoints.variables import saver_of
from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.collectives.stop_vote import StopVote
from gradwire.errors import UsageError
from gradwire.graphs import per_graph, run_bare
from gradwire.rank_state import rank_state
from gradwire.runtime import leaving


class RankCheckpointHook(AllRanksHook, tf.train.CheckpointSaverHook):
    """Saves and restores the variables and every rank's own state, such as its residuals.

    Give one to every rank, first among the hooks, in `MonitoredTrainingSession` or
    `Estimator.train`. When the session starts it restores the newest whole checkpoint, and
    broadcasts rank 0's variables. When any rank leaves its loop, all stop at that step and save.
    After SIGTERM they do the same, and then exit. Each checkpoint compares the ranks' weights, and
    warns if they have drifted apart.

    Args:
        checkpoint_dir: rank 0's directory, which the others need not see. A member of an ensemble
            uses the folder `member-<rank>` in it.
        save_steps: how many global steps lie between checkpoints.
        last_step: where to stop. Unlike `StopAtStepHook`, a finished job takes no further step.
        keep: how many checkpoints to keep.
        listeners: `CheckpointSaverListener`s. They run on rank 0, and one that asks to stop stops
            all ranks.
        save_secs: how long training goes on before a further checkpoint is written beside it. By
            default that costs under 2% of the time, and it is ten minutes at most. 0 writes none.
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
        save_secs: Optional[float] = None,
    ) -> None:
        if not checkpoint_dir:
            raise UsageError(
                "RankCheckpointHook needs checkpoint_dir on every rank, not only on 0."
            )
        self._directory = Path(checkpoint_dir)
        super().__init__()
        keep_events_apart(self._directory)
        if save_secs is not None and not (isinstance(save_secs, numbers.Real) and save_secs >= 0):
            raise UsageError(f"save_secs must be None, or 0 or more seconds; got {save_secs!r}.")
        self._intervals = Intervals(arguments.count("save_steps", save_steps), save_secs)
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
        warn_of_misread_model_dir(compat.calling_model_dir())
        self._vote = per_graph(StopVote)
        self._checkpointer = Checkpointer(
            directory,
            rank_state(),
            Group(),
            self._keep,
            saver=saver_of(compat.calling_scaffold()),
            listeners=self._listeners,
        )
        self._stopper = stopper_for(self._checkpointer, self._intervals, self._vote)
        self._has_session = False

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        refuse_second_session(self._has_session)
        self._has_session = True
        with contextlib.ExitStack() as held:
            held.callback(self._checkpointer.release)
            self._start(session, coord)
            held.enter_context(leaving.noting_sigterm())
            self._held = held.pop_all()
        compat.on_close(session, self._held.close)

    def _start(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        is_restored = self._checkpointer.restore(session)
        step = int(run_bare(session, self._global_step))
        save = functools.partial(self._checkpointer.save, session)
        self._stopper.start(session, step, is_restored, save)
        if self._is_finished(step):
            coord.request_stop()
        elif is_restored and step:
            self._checkpointer.warn_of_inexact_input()

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        return None

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        # Read afresh: a value fetched with the step may be from before its increment.
        fetches = [self._global_step, self._vote.has_heard_notice]
        step, has_heard_notice = run_context.session.run(fetches)
        stops = self._stopper.after_step(int(step), has_heard_notice)
        if stops or self._is_finished(step) or leaving.next_size():
            run_context.request_stop()

    def end(self, session: tf.Session) -> None:
        with self._held:
            step = int(run_bare(session, self._global_step))
            step = self._stopper.finish(step, is_resizing=bool(leaving.next_size()))
            self._checkpointer.release()
            if any(allgather_value(Group(), leaving.is_asked_to_stop())):
                leaving.exit_after_stop(step, speaks=Group().rank == 0)

    def _is_finished(self, step: int) -> bool:
        return self._last_step is not None and step >= self._last_step
