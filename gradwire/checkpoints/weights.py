"""Reads a model's weights alone, for evaluation, export or the start of another job."""

import warnings
from pathlib import Path
from typing import List

import tensorflow.compat.v1 as tf

from gradwire.checkpoints import variables
from gradwire.checkpoints.store import DamagedCheckpoint, Store, step_of
from gradwire.errors import DataError, GradwireWarning

AVERAGE_SUFFIX = "/weight_average"


class WeightsReader:
    """For the default graph's trainable variables, their averages, and moving statistics."""

    def __init__(self) -> None:
        moving = filter(variables.is_moving_statistic, tf.global_variables())
        averages = [one for one in tf.global_variables() if one.op.name.endswith(AVERAGE_SUFFIX)]
        self._weights = [*tf.trainable_variables(), *averages, *moving]
        self._saveables = variables.Saveables(self._weights)

    def restore(self, session: tf.Session, source: Path) -> int:
        """Takes a checkpoint, or the newest readable one in a directory. Returns its step."""
        problems: List[str] = []
        for prefix in _checkpoints_at(source):
            try:
                variables.require_variables(prefix, self._weights)
                self._saveables.restore(session, prefix)
            except DamagedCheckpoint as error:
                problems.append(str(error))
                continue
            for problem in problems:
                warnings.warn(f"{problem}. Using {prefix} instead.", GradwireWarning, stacklevel=2)
            return max(0, step_of(prefix))
        raise DataError("; ".join(problems) + "." if problems else f"{source} has no checkpoint.")


def _checkpoints_at(source: Path) -> List[str]:
    if not source.is_dir():
        prefix = str(source.with_suffix("") if source.suffix == ".index" else source)
        return [prefix] if Path(f"{prefix}.index").exists() else []
    store = Store(source)
    plain = store.plain_checkpoint()
    prefixes = [store.prefix(step) for step in store.steps()] + ([plain] if plain else [])
    return sorted(prefixes, key=step_of, reverse=True)
