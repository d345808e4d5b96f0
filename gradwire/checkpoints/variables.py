"""The part of a checkpoint that TensorFlow writes: variables and other saveable objects."""

import contextlib
import errno
import hashlib
import os
from pathlib import Path
from typing import ContextManager, Dict, Iterator, List, Optional, Sequence, Union

import horovod.tensorflow as hvd
import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.checkpoints.aliases import cause_of, directory_alias, prefix_alias
from gradwire.checkpoints.own_variables import holding, mean_over_ranks
from gradwire.checkpoints.store import DamagedCheckpoint
from gradwire.collectives.host import HostChannel
from gradwire.compat import SaveableObject
from gradwire.errors import UsageError
from gradwire.files import StorageError, paths_matching
from gradwire.graphs import load_all, per_graph
from gradwire.pipelines.transport.position import DataPositions

MOVING_STATISTICS = ("moving_mean", "moving_variance", "moving_stddev", "renorm_")

# A failed checksum, a file that is cut short, and an index without its header.
_DAMAGE = (tf.errors.DataLossError, tf.errors.OutOfRangeError, tf.errors.InternalError)
_MISFIT = (tf.errors.NotFoundError, tf.errors.InvalidArgumentError)


class Saveables:
    """Some variables or saveable objects, of which there may be none."""

    def __init__(self, saveables: Sequence[Union[tf.Variable, SaveableObject]]) -> None:
        self._saver = tf.train.Saver(list(saveables), max_to_keep=None) if saveables else None

    def save(self, session: tf.Session, prefix: str) -> None:
        if self._saver is None:
            return
        with directory_alias(Path(prefix).parent) as directory:
            alias = str(directory / Path(prefix).name)
            self._saver.save(session, alias, write_meta_graph=False, write_state=False)
        for path in (f"{prefix}.index", f"{prefix}.data-00000-of-00001"):
            with Path(path).open("rb") as handle:
                os.fsync(handle.fileno())

    def restore(self, session: tf.Session, prefix: str) -> None:
        if self._saver is None:
            return
        with reading(prefix) as alias:
            self._saver.restore(session, alias)


class SharedVariables:
    """The variables that all ranks hold alike. Rank 0 saves and restores them."""

    def __init__(self, channel: HostChannel) -> None:
        self._channel = channel
        self._positions = list(per_graph(DataPositions).variables)
        self._step = tf.train.get_global_step()
        variables = tf.global_variables() + self._positions
        others = [each for each in saveable_objects() if not is_iterator(each)]
        # A checkpoint written without gradwire lacks our own variables, and still restores.
        self._own = [each for each in variables if each.op.name.startswith("gradwire_")]
        self._model = [each for each in variables if not each.op.name.startswith("gradwire_")]
        self._all_saver = Saveables(variables + saveable_objects())
        self._model_saver = Saveables(self._model + others)
        self._own_savers = [Saveables([variable]) for variable in self._own]
        self._moving = sorted(filter(is_moving_statistic, variables), key=lambda each: each.name)
        self._variables, self._broadcast = variables, tf.no_op()
        if channel.group.size > 1:
            with tf.name_scope(None), tf.name_scope("gradwire_restore"):
                self._broadcast = hvd.broadcast_variables(variables, 0)

    def save(self, session: tf.Session, prefix: str) -> None:
        self._all_saver.save(session, prefix)

    def restore(self, session: tf.Session, prefix: str) -> None:
        shapes = require_variables(prefix, self._model)
        self._model_saver.restore(session, prefix)
        for variable, saver in zip(self._own, self._own_savers):
            if variable.op.name in shapes:
                saver.restore(session, prefix)

    def broadcast(self, session: tf.Session) -> None:
        """Ranks that have drawn from one seed agree already, and spare a slow link the model."""
        if self._channel.group.size > 1:
            digest = hashlib.sha256()
            for value in session.run(self._variables):
                digest.update(np.ascontiguousarray(value).tobytes())
            if len(set(self._channel.allgather(session, digest.hexdigest()))) > 1:
                session.run(self._broadcast)

    def forget_positions(self, session: tf.Session) -> None:
        session.run([variable.initializer for variable in self._positions])

    def agreed_on_place(self, session: tf.Session, step: int) -> ContextManager[None]:
        """For a while, all ranks are at `step` and at the earliest position in the data.

        A rank may be ahead, or have taken the batch of a step that the others have called off.
        """
        places: List[int] = []
        if self._positions:
            mine = [int(position) for position in session.run(self._positions)]
            places = [min(each) for each in zip(*self._channel.allgather(session, mine))]
        if self._step is None:
            return holding(session, self._positions, places)
        return holding(session, [*self._positions, self._step], [*places, step])

    def average_moving_statistics(self, session: tf.Session) -> None:
        """Batch normalisation sees only its own rank's examples."""
        if self._channel.group.size > 1:
            means = mean_over_ranks(self._channel, session, self._moving)
            load_all(session, zip(self._moving, means))


def require_variables(prefix: str, variables: Sequence[tf.Variable]) -> Dict[str, List[int]]:
    """The shapes in a checkpoint by name, once it is known to suit `variables`."""
    with reading(prefix) as alias:
        shapes: Dict[str, List[int]] = tf.train.load_checkpoint(alias).get_variable_to_shape_map()
    for variable in variables:
        problem = _mismatch(variable, shapes)
        if problem:
            raise UsageError(f"{prefix} is not a checkpoint of this model: {problem}.")
    return shapes


@contextlib.contextmanager
def reading(prefix: str) -> Iterator[str]:
    """Gives the name by which TensorFlow is to read a checkpoint, and tells its errors apart."""
    try:
        with prefix_alias(prefix) as alias:
            # With its index gone, TensorFlow would look for the old format, and blame that.
            if not Path(f"{prefix}.index").exists() and not paths_matching(Path(prefix)):
                raise DamagedCheckpoint(f"{prefix}.index is missing")
            yield alias
    except (OSError, tf.errors.OpError) as error:
        cause = cause_of(error)
        if isinstance(error, _DAMAGE) or (
            cause == os.strerror(errno.ENOENT) and _lacks_data(prefix)
        ):
            raise DamagedCheckpoint(f"{prefix} cannot be read: {cause}") from None
        if isinstance(error, _MISFIT):
            raise UsageError(f"{prefix} does not suit this graph: {cause}.") from None
        raise StorageError(f"{prefix} cannot be read: {cause}.") from None


def _lacks_data(prefix: str) -> bool:
    """An iterator that is restored opens files too, and they are not the checkpoint's."""
    directory, start = Path(prefix).parent, f"{Path(prefix).name}.data-"
    shards = [name for name in os.listdir(directory) if name.startswith(start)]
    return not shards or not shards[0].endswith(f"-of-{len(shards):05}")


def saveable_objects() -> List[SaveableObject]:
    return list(tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS))


def is_iterator(saveable: SaveableObject) -> bool:
    tensors = [spec.tensor for spec in getattr(saveable, "specs", [])]
    return any(tensor.op.type == "SerializeIterator" for tensor in tensors)


def is_moving_statistic(variable: tf.Variable) -> bool:
    leaf = variable.op.name.rsplit("/", 1)[-1]
    return bool(variable.dtype.is_floating and leaf.startswith(MOVING_STATISTICS))


def _mismatch(variable: tf.Variable, shapes: Dict[str, List[int]]) -> Optional[str]:
    partition = compat.partition_of(variable)
    name = partition.full_name if partition else variable.op.name
    shape = tf.TensorShape(partition.full_shape if partition else variable.shape)
    if name not in shapes:
        return f"it has no variable {name}"
    if not shape.is_compatible_with(shapes[name]):
        return f"its {name} has shape {tuple(shapes[name])}, not {shape}"
    return None
