"""Keeps MonitoredSession and Estimator from deciding, on one rank, what concerns all."""

import functools
import inspect
import os
import warnings
from pathlib import Path
from typing import Any, Callable, Optional, Sequence, Set

import tensorflow.compat.v1 as tf

from gradwire.checkpoints.aliases import is_misread
from gradwire.checkpoints.store import Store
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import GradwireWarning, TrainingError, UsageError
from gradwire.runtime.placement import ALONE, find_placement

_job_directories: Set[Path] = set()


class AllRanksHook:
    """Marks a hook that every rank passes to its training loop."""

    def __init__(self) -> None:
        _share_estimators_early_return()


def refuse_second_session(has_session: bool) -> None:
    """MonitoredSession answers AbortedError by starting again, without end and on one rank only."""
    if has_session:
        raise TrainingError(
            "A step raised AbortedError or UnavailableError, and this rank's session was made "
            "anew. The other ranks cannot follow, so the job ends."
        )


def on_close(session: tf.Session, action: Callable[[], object]) -> None:
    """A hook's `end` is not called after an error, but its session is closed."""
    close = session.close

    def close_and_act() -> None:
        try:
            close()
        finally:
            action()

    session.close = close_and_act


def keep_events_apart(directory: Path) -> None:
    """Summaries for a folder in `directory` go to its subfolder `rank_<r>`, on all ranks but 0.

    TensorFlow names an event file by the second and the host, so ranks would write into one. They
    cannot just write none: a summary may fetch a collective, which all must run.
    """
    _job_directories.add(directory.resolve())
    _redirect_shared_writers()


@functools.lru_cache(maxsize=None)
def _redirect_shared_writers() -> None:
    """Estimator and TensorFlow's hooks all get their writers from this cache."""
    original = tf.summary.FileWriterCache.get

    def get(logdir: Any) -> tf.summary.FileWriter:
        rank, path = (find_placement() or ALONE).rank, Path(os.fsdecode(logdir)).resolve()
        is_shared = rank > 0 and _job_directories.intersection([path, *path.parents])
        return original(str(path / f"rank_{rank}") if is_shared else logdir)

    tf.summary.FileWriterCache.get = staticmethod(get)


def refuse_second_saver(directory: Path) -> None:
    """Its checkpoints would lack the ranks' state, and would push ours out."""
    frame = inspect.currentframe()
    while frame is not None:
        # A hook is told nothing of the others, but the session that calls it holds the list.
        for hook in getattr(frame.f_locals.get("self"), "_hooks", None) or []:
            other = getattr(hook, "_checkpoint_dir", None)
            is_saver = isinstance(hook, tf.train.CheckpointSaverHook)
            if is_saver and other and Path(other).resolve() == directory.resolve():
                raise UsageError(
                    f"Another CheckpointSaverHook writes to {directory} as well. Give "
                    "MonitoredTrainingSession no checkpoint_dir, or save_checkpoint_secs=None."
                )
        frame = frame.f_back


@functools.lru_cache(maxsize=None)
def _share_estimators_early_return() -> None:
    """Makes all ranks skip a finished job if rank 0 does, when one of our hooks is passed.

    `Estimator.train` returns before it calls any hook if its own `model_dir` has reached
    `max_steps`. Where only rank 0 has that directory, the others would wait for ever.
    """
    original = tf.estimator.Estimator.train

    @functools.wraps(original)
    def train(
        self: Any,
        input_fn: Any,
        hooks: Optional[Sequence[Any]] = None,
        steps: Optional[int] = None,
        max_steps: Optional[int] = None,
        saving_listeners: Any = None,
    ) -> Any:
        hooks = list(hooks or [])
        is_ours = any(isinstance(hook, AllRanksHook) for hook in hooks)
        if is_ours and is_misread(self.model_dir):
            warnings.warn(
                f"TensorFlow takes {self.model_dir} for a pattern. RankCheckpointHook saves and "
                "resumes there, but the Estimator's own evaluate, predict and export find no "
                "checkpoint. Give it a model_dir without [ and \\, such as a link to this one.",
                GradwireWarning,
                stacklevel=2,
            )
        if is_ours and max_steps and steps is None and _is_finished(self, max_steps):
            return self
        return original(self, input_fn, hooks, steps, max_steps, saving_listeners)

    tf.estimator.Estimator.train = train


def _is_finished(estimator: tf.estimator.Estimator, max_steps: int) -> bool:
    group, step = Group(), 0
    if group.size == 1 and not is_misread(estimator.model_dir):
        return False
    if group.rank == 0 and is_misread(estimator.model_dir):
        step = max(Store(Path(estimator.model_dir)).steps(), default=0)
    elif group.rank == 0 and estimator.latest_checkpoint():
        step = int(estimator.get_variable_value(tf.GraphKeys.GLOBAL_STEP))
    return bool(allgather_value(group, step)[0] >= max_steps)
