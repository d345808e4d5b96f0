"""Reads a model's weights alone, for evaluation, export or the start of another job."""

import warnings
from pathlib import Path
from typing import Dict, List, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.checkpoints import variables
from gradwire.checkpoints.store import DamagedCheckpoint, Store, step_of
from gradwire.errors import DataError, GradwireWarning

AVERAGE_SUFFIX = "/weight_average"


def weights() -> List[tf.Variable]:
    """The default graph's trainable variables, their averages, and moving statistics."""
    moving = filter(variables.is_moving_statistic, tf.global_variables())
    averages = [one for one in tf.global_variables() if one.op.name.endswith(AVERAGE_SUFFIX)]
    return [*tf.trainable_variables(), *averages, *moving]


class WeightsReader:
    def __init__(self, wanted: Sequence[tf.Variable]) -> None:
        self._weights = wanted
        self.prefix = ""
        """Of the checkpoint that was restored."""
        self._saveables = variables.Saveables(wanted)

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
            self.prefix = prefix
            return max(0, step_of(prefix))
        raise DataError("; ".join(problems) + "." if problems else f"{source} has no checkpoint.")


def shapes_in(source: Path) -> Dict[str, Tuple[int, ...]]:
    """Of the weights in any TensorFlow checkpoint, or in the newest of a directory.

    A checkpoint does not say what is trainable. This leaves out integers, scalars, moving
    statistics, and what is named as a slot or an average of another variable.
    """
    prefixes = _checkpoints_at(source)
    if not prefixes:
        raise DataError(f"{source} has no checkpoint.")
    prefix = prefixes[0]
    with variables.reading(prefix) as alias:
        reader = tf.train.NewCheckpointReader(alias)
        shapes, types = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()

    def is_weight(name: str) -> bool:
        parts = name.split("/")
        owners = ("/".join(parts[start:-1]) for start in range(len(parts) - 1))
        is_slot = ".OPTIMIZER_SLOT" in parts or any(
            shapes.get(owner) == shapes[name] for owner in owners
        )
        is_moving = any(part.startswith(variables.MOVING_STATISTICS) for part in parts)
        return bool(types[name].is_floating and shapes[name] and not is_slot and not is_moving)

    return {name: tuple(shapes[name]) for name in sorted(shapes) if is_weight(name)}


def _checkpoints_at(source: Path) -> List[str]:
    if not source.is_dir():
        prefix = str(source.with_suffix("") if source.suffix == ".index" else source)
        return [prefix] if Path(f"{prefix}.index").exists() else []
    store = Store(source)
    plain = store.plain_checkpoint()
    store.require_known_version()
    prefixes = [store.prefix(step) for step in store.steps()] + ([plain] if plain else [])
    return sorted(prefixes, key=step_of, reverse=True)
