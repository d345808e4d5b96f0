"""Keeps MonitoredSession and Estimator from deciding, on one rank, what concerns all."""

import os
import warnings
from pathlib import Path
from typing import List, Optional, Set

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.checkpoints.aliases import is_misread
from gradwire.checkpoints.store import Store
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import GradwireWarning, TrainingError, UsageError
from gradwire.runtime.placement import ALONE, find_placement

_job_directories: Set[Path] = set()


class AllRanksHook:
    """Marks a hook that every rank passes to its training loop."""


def refuse_second_session(has_session: bool) -> None:
    """MonitoredSession answers AbortedError by starting again, without end and on one rank only."""
    if has_session:
        raise TrainingError(
            "A step raised AbortedError or UnavailableError, and this rank's session was made "
            "anew. The other ranks cannot follow, so the job ends."
        )


def keep_events_apart(directory: Path) -> None:
    """Summaries for a folder in `directory` go to its subfolder `rank_<r>`, on all ranks but 0.

    TensorFlow names an event file by the second and the host, so ranks would write into one. They
    cannot just write none: a summary may fetch a collective, which all must run.
    """
    _job_directories.add(directory.resolve())
    compat.patch_summary_writers(_own_folder)


def _own_folder(logdir: str) -> str:
    rank, path = (find_placement() or ALONE).rank, Path(os.fsdecode(logdir)).resolve()
    is_shared = rank > 0 and _job_directories.intersection([path, *path.parents])
    return str(path / f"rank_{rank}") if is_shared else logdir


def refuse_second_saver(directory: Path) -> None:
    """Its checkpoints would lack the ranks' state, and would push ours out."""
    if any(Path(other).resolve() == directory.resolve() for other in compat.saver_directories()):
        raise UsageError(
            f"Another CheckpointSaverHook writes to {directory} as well. Give "
            "MonitoredTrainingSession no checkpoint_dir, or save_checkpoint_secs=None."
        )


def _skips_training(
    estimator: tf.estimator.Estimator,
    hooks: List[tf.train.SessionRunHook],
    max_steps: Optional[int],
) -> bool:
    """With one of our hooks, all ranks skip a finished job if rank 0 does.

    Where only rank 0 has the `model_dir`, the others would wait for ever.
    """
    if not any(isinstance(hook, AllRanksHook) for hook in hooks):
        return False
    if is_misread(estimator.model_dir):
        warnings.warn(
            f"TensorFlow takes {estimator.model_dir} for a pattern. RankCheckpointHook saves and "
            "resumes there, but the Estimator's own evaluate, predict and export find no "
            "checkpoint. Give it a model_dir without [ and \\, such as a link to this one.",
            GradwireWarning,
            stacklevel=3,
        )
    return _is_finished(estimator, max_steps) if max_steps else False


def _is_finished(estimator: tf.estimator.Estimator, max_steps: int) -> bool:
    group, step = Group(), 0
    if group.size == 1 and not is_misread(estimator.model_dir):
        return False
    if group.rank == 0 and is_misread(estimator.model_dir):
        step = max(Store(Path(estimator.model_dir)).steps(), default=0)
    elif group.rank == 0 and estimator.latest_checkpoint():
        step = int(estimator.get_variable_value(tf.GraphKeys.GLOBAL_STEP))
    return bool(allgather_value(group, step)[0] >= max_steps)


# Not when a hook is made: `estimator.train(..., hooks=[Hook()])` has found the method by then.
compat.patch_estimator_train(_skips_training)
