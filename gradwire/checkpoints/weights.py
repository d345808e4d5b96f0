"""Reads a model's weights alone, for evaluation, export or the start of another job."""

import re
from pathlib import Path
from typing import Callable, Dict, Iterable, List, Optional, Sequence, Tuple, TypeVar

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.checkpoints import variables
from gradwire.checkpoints.own_variables import MOVING_STATISTICS
from gradwire.checkpoints.store import DamagedCheckpoint, Store, step_of
from gradwire.errors import DataError, warn

AVERAGE_SUFFIX = "/weight_average"

T = TypeVar("T")


def model_variables() -> List[tf.Variable]:
    """The default graph's global ones, but for the global step and gradwire's own."""
    step = tf.train.get_global_step()
    return [
        each
        for each in tf.global_variables()
        if each is not step and not each.name.startswith("gradwire_")
    ]


def restore_weights(
    session: tf.Session,
    source: Path,
    wanted: Sequence[tf.Variable],
    saver: Optional[tf.train.Saver] = None,
) -> str:
    """From a checkpoint, or the newest readable one in a directory. Returns its prefix.

    The model's own `saver` decides what must be there, and under which names.
    """
    listed = compat.names_in(saver)

    def read(prefix: str) -> None:
        needed = [each for each in wanted if not listed or each.op.name in listed]
        shapes = variables.require_variables(prefix, needed, listed)
        others = [each for each in wanted if each.op.name not in listed]
        found = [each for each in others if variables.saved_name(each) in shapes]
        found += variables.saveable_objects()
        variables.Saveables(found, restores=True).restore(session, prefix)
        if saver and listed:
            saver.build()
            with variables.reading(prefix) as alias:
                saver.restore(session, alias)

    return _from_newest_readable(source, read)[0]


def read_weights(source: Path, names: Iterable[str]) -> Tuple[str, Dict[str, np.ndarray]]:
    """The checkpoint that `restore_weights` would take, and those of `names` that it has."""

    def read(prefix: str) -> Dict[str, np.ndarray]:
        with variables.reading(prefix) as alias:
            reader = tf.train.NewCheckpointReader(alias)
            return {
                name: np.asarray(reader.get_tensor(name))
                for name in names
                if reader.has_tensor(name)
            }

    return _from_newest_readable(source, read)


def _from_newest_readable(source: Path, read: Callable[[str], T]) -> Tuple[str, T]:
    problems: List[str] = []
    for prefix in _checkpoints_at(source):
        try:
            _require_the_mean(prefix)
            result = read(prefix)
        except DamagedCheckpoint as error:
            problems.append(str(error))
            continue
        for problem in problems:
            warn(f"{problem}. Using {prefix} instead.", stacklevel=3)
        return prefix, result
    raise DataError("; ".join(problems) + "." if problems else f"{source} has no checkpoint.")


def _require_the_mean(prefix: str) -> None:
    step = step_of(prefix)
    if not Store(Path(prefix).parent).describe(step).has_mean:
        raise DamagedCheckpoint(
            f"{prefix} holds only rank 0's own weights, since fetching the others' would have "
            f"held training up. To save the mean model, train again up to step {step}"
        )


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
        is_moving = any(part.startswith(MOVING_STATISTICS) for part in parts)
        return bool(types[name].is_floating and shapes[name] and not is_slot and not is_moving)

    return {name: tuple(shapes[name]) for name in sorted(shapes) if is_weight(name)}


def _checkpoints_at(source: Path) -> List[str]:
    """Published checkpoints may be a single file, in TensorFlow's first format."""
    if not source.is_dir():
        prefix = re.sub(r"\.(index|meta|data-[0-9]+-of-[0-9]+)$", "", str(source))
        return [prefix] if Path(f"{prefix}.index").exists() or Path(prefix).is_file() else []
    store = Store(source)
    plain = store.plain_checkpoint()
    store.require_known_version()
    prefixes = [store.prefix(step) for step in store.steps()] + ([plain] if plain else [])
    if prefixes:
        return sorted(prefixes, key=step_of, reverse=True)
    single = [str(path) for path in source.glob("*.ckpt") if path.is_file()]
    return single if len(single) == 1 else []
