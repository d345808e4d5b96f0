"""A new job's first weights: those of `--init-from`, or what its task has pretrained."""

from pathlib import Path
from typing import Callable, List, Optional, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.checkpoints.weights import read_weights, weights
from gradwire.errors import UsageError
from gradwire.estimators.task import Task, TaskData, Weights
from gradwire.graphs import load_all

_LISTED_NAMES = 4


class FirstWeights:
    """Built in the training graph."""

    def __init__(self, task: Task, data: Optional[TaskData], say: Callable[[str], None]) -> None:
        self._task, self._data, self._say, self._variables = task, data, say, weights()

    def load(self, session: tf.Session, source: Optional[Path]) -> None:
        """Into this rank alone."""
        drawn = self._whole(session.run(self._variables))
        found = self._from(source, drawn) if source else self._task.pretrained_weights(drawn)
        for name in [name for name in found if np.shape(found[name]) != np.shape(drawn.get(name))]:
            raise UsageError(f"The model has no weight {name} of the shape {found[name].shape}.")
        taken = [each for each in self._variables if _name_of(each) in found]
        load_all(session, [(each, found[_name_of(each)][_part_of(each)]) for each in taken])

    def _whole(self, values: Sequence[np.ndarray]) -> Weights:
        """As a checkpoint holds them, with the parts of a partitioned variable joined."""
        joined: Weights = {}
        for variable, value in zip(self._variables, values):
            partition = compat.partition_of(variable)
            if partition is None:
                joined[variable.op.name] = value
            else:
                empty = np.empty(partition.full_shape, value.dtype)
                joined.setdefault(partition.full_name, empty)[_part_of(variable)] = value
        return joined

    def _from(self, source: Path, drawn: Weights) -> Weights:
        """A head differs only in its number of outputs. Another layer's would show in the next."""
        prefix, saved = read_weights(source, drawn)
        remark = self._task.match_weights(saved, drawn, self._data, Path(prefix).parent)
        head: List[str] = []
        for name, value in drawn.items():
            if name not in saved:
                problem = f"it has no variable {name}"
            elif saved[name].shape == value.shape:
                continue
            elif value.ndim == saved[name].ndim and saved[name].shape[:-1] == value.shape[:-1]:
                head.append(name)
                continue
            else:
                problem = f"its {name} has shape {saved[name].shape}, not {value.shape}"
            raise UsageError(f"{prefix} is not a checkpoint of this model: {problem}.")
        described = [
            f"{name} (there {saved[name].shape}, here {drawn[name].shape})" for name in head
        ]
        if head and len(head) == len(drawn):
            raise UsageError(f"{prefix} has no weight of this model's shape: {described[0]}.")
        taken = {name: saved[name] for name in drawn if name not in head}
        numbers = sum(value.size for value in taken.values())
        self._say(
            f"Took {len(taken):,} of {len(drawn):,} weights ({numbers:,} numbers) from {prefix}."
        )
        if head:
            more = f", and {len(head) - _LISTED_NAMES} more" * (len(head) > _LISTED_NAMES)
            self._say(f"The head starts anew: {', '.join(described[:_LISTED_NAMES])}{more}.")
        if remark:
            self._say(remark)
        return taken


def _name_of(variable: tf.Variable) -> str:
    partition = compat.partition_of(variable)
    return str(partition.full_name if partition else variable.op.name)


def _part_of(variable: tf.Variable) -> tuple:
    partition = compat.partition_of(variable)
    spans = zip(partition.var_offset, partition.var_shape) if partition else ()
    return tuple(slice(start, start + length) for start, length in spans)
