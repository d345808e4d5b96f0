"""How a caller follows a training loop, and ends it."""

import enum
from typing import Optional

from gradwire.checkpoints.restoring import Restored
from gradwire.training.history import History, Point


class Ending(enum.Enum):
    FINISHED = enum.auto()
    INPUT_ENDED = enum.auto()
    OUT_OF_PATIENCE = enum.auto()
    HOOK_STOPPED = enum.auto()
    """By a `SessionRunHook` of the model, or one of its listeners."""
    INTERRUPTED = enum.auto()
    """By SIGTERM, or to go on at another number of ranks."""


class LoopHook:
    """Every rank's loop calls its own. A model's `SessionRunHook`s are in model_hooks.py."""

    def on_message(self, text: str) -> None:
        """The loop has something to tell the user."""

    def after_restore(self, restored: Restored) -> None:
        """If the run goes on from one of the job's checkpoints."""

    def after_step(self, point: Point, last_step: Optional[int]) -> None:
        """After each applied step. `last_step` is where the job will end, if that is known."""

    def after_save(self, step: int, history: History, is_last: bool) -> None:
        """On all ranks together, for each checkpoint and for the one that a run resumes from."""

    def ending_at(self, step: int) -> Optional[Ending]:
        """Why the loop should save and return before its next step. All ranks must agree."""
        return None
