"""Keeps MonitoredSession and Estimator from deciding, on one rank, what concerns all."""

import functools
import inspect
from pathlib import Path
from typing import Any, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.collectives.host import gather_once
from gradwire.errors import TrainingError, UsageError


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
        if is_ours and max_steps and steps is None and _is_finished(self, max_steps):
            return self
        return original(self, input_fn, hooks, steps, max_steps, saving_listeners)

    tf.estimator.Estimator.train = train


def _is_finished(estimator: tf.estimator.Estimator, max_steps: int) -> bool:
    group, step = Group(), 0
    if group.size == 1:
        return False
    if group.rank == 0 and estimator.latest_checkpoint():
        step = int(estimator.get_variable_value(tf.GraphKeys.GLOBAL_STEP))
    return bool(gather_once(group, step, estimator.config.session_config)[0] >= max_steps)
