"""Keeps MonitoredSession and Estimator from deciding, on one rank, what concerns all."""

import os
from pathlib import Path
from typing import Optional, Sequence, Set

from gradwire import compat
from gradwire.checkpoints.aliases import is_misread
from gradwire.checkpoints.store import Store
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import TrainingError, UsageError, warn
from gradwire.runtime.placement import ALONE, find_placement

_job_directories: Set[Path] = set()


class AllRanksHook:
    """Marks a hook that every rank passes to its training loop."""

    def __init__(self) -> None:
        compat.patch_estimator_start(_start_step)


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


def warn_of_misread_model_dir(model_dir: Optional[str]) -> None:
    """`model_dir` is that of the Estimator that is training, if one is."""
    if model_dir and is_misread(model_dir):
        warn(
            f"TensorFlow takes {model_dir} for a pattern. RankCheckpointHook saves and "
            "resumes there, but the Estimator's own evaluate, predict and export find no "
            "checkpoint. Give it a model_dir without [ and \\, such as a link to this one."
        )


def _start_step(model_dir: str, own_step: int, max_steps: int, hooks: Sequence[object]) -> int:
    """With one of our hooks it is rank 0's, so that all ranks skip a finished job together.

    Where only rank 0 has the `model_dir`, the others would wait for ever.
    """
    if not any(isinstance(hook, AllRanksHook) for hook in hooks):
        return own_step
    group = Group()
    if group.rank == 0 and is_misread(model_dir):
        own_step = max(Store(Path(model_dir)).steps(), default=0)
    step = allgather_value(group, int(own_step))[0]
    if step >= max_steps:  # No hook will begin, and so none will warn.
        warn_of_misread_model_dir(model_dir)
    return step
