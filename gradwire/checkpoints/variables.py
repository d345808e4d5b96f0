"""The part of a checkpoint that TensorFlow writes: variables and other saveable objects."""

import contextlib
import errno
import functools
import hashlib
import os
import pickle
from pathlib import Path
from typing import (
    Any,
    Callable,
    Collection,
    Dict,
    Iterator,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    Union,
)

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.checkpoints.aliases import cause_of, directory_alias, prefix_alias
from gradwire.checkpoints.own_variables import PREFIX
from gradwire.checkpoints.store import DamagedCheckpoint
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value, broadcast_arrays
from gradwire.compat import SaveableObject
from gradwire.errors import UsageError
from gradwire.files import StorageError, paths_matching
from gradwire.graphs import host_only, load_all, run_bare

Names = Mapping[str, str]
"""For the names of some variables' ops, other names that they have in a checkpoint."""

# A failed checksum, a file that is cut short, and an index without its header.
_DAMAGE = (tf.errors.DataLossError, tf.errors.OutOfRangeError, tf.errors.InternalError)
_MISFIT = (tf.errors.NotFoundError, tf.errors.InvalidArgumentError)


class Saveables:
    """Some variables or saveable objects, of which there may be none.

    Unlike a `tf.train.Saver`, it builds only the directions that are asked for.
    """

    def __init__(
        self,
        saveables: Sequence[Union[tf.Variable, SaveableObject]],
        names: Optional[Names] = None,
        saves: bool = False,
        restores: bool = False,
    ) -> None:
        by_name: Dict[str, Any] = {}
        others = []
        for each in saveables:
            if not (names and isinstance(each, tf.Variable)):
                others.append(each)
            elif compat.partition_of(each):
                by_name.setdefault(saved_name(each, names), []).append(each)
            else:
                by_name[saved_name(each, names)] = each
        by_name.update(compat.by_saved_name(others))
        with tf.name_scope("gradwire_checkpoint"):
            objects, self._prefix = compat.saveable_objects_of(by_name), tf.placeholder(tf.string)
            self._save = compat.save_op(self._prefix, objects) if objects and saves else None
            self._load = compat.restore_op(self._prefix, objects) if objects and restores else None

    def save(self, session: tf.Session, prefix: str) -> None:
        if self._save is None:
            return
        with _writing(prefix) as alias:
            run_bare(session, self._save, {self._prefix: alias})

    def restore(self, session: tf.Session, prefix: str) -> None:
        if self._load is not None:
            with reading(prefix) as alias:
                run_bare(session, self._load, {self._prefix: alias})


@contextlib.contextmanager
def _writing(prefix: str) -> Iterator[str]:
    """Gives the name by which TensorFlow is to write a checkpoint, and sees it onto the disk."""
    with directory_alias(Path(prefix).parent) as directory:
        yield str(directory / Path(prefix).name)
    for path in (f"{prefix}.index", f"{prefix}.data-00000-of-00001"):
        with Path(path).open("rb") as handle:
            os.fsync(handle.fileno())


class _Entry(NamedTuple):
    """One tensor of TensorFlow's checkpoint."""

    name: str
    slice_spec: str
    dtype: tf.DType


class Snapshot(NamedTuple):
    """The values to save. Writing them needs neither their graph nor its session."""

    variables: Dict[str, np.ndarray]
    """By the names of their ops."""
    others: List[np.ndarray]
    save: Callable[[str, List[np.ndarray]], None]

    def replacing(self, values: Mapping[str, Any]) -> "Snapshot":
        return self._replace(variables={**self.variables, **values})

    def write(self, prefix: str) -> None:
        with _writing(prefix) as alias:
            self.save(alias, [*self.variables.values(), *self.others])


def _saving(entries: Sequence[_Entry]) -> Callable[[str, List[np.ndarray]], None]:
    """A function that writes these entries under a prefix. It takes a variant serialised."""

    @functools.lru_cache(maxsize=None)
    def build() -> Callable[..., None]:
        with tf.Graph().as_default():
            prefix, inputs, tensors = tf.placeholder(tf.string), [], []
            for entry in entries:
                is_variant = entry.dtype == tf.variant
                inputs.append(tf.placeholder(tf.string if is_variant else entry.dtype))
                tensors.append(
                    tf.io.parse_tensor(inputs[-1], tf.variant) if is_variant else inputs[-1]
                )
            names, slices, _ = zip(*entries)
            save = tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=tensors
            )
            # It then runs on the caller's thread, and holds up none of training's.
            config = host_only(inter_op_parallelism_threads=-1)
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            session = tf.Session(config=config)
        return lambda *values: session.run(save, dict(zip([prefix, *inputs], values)))

    return lambda prefix, values: build()(prefix, *values)


class SharedVariables:
    """The variables that all ranks hold alike. Rank 0 saves and restores them."""

    def __init__(
        self, group: Group, positions: Sequence[tf.Variable], saver: Optional[tf.train.Saver]
    ) -> None:
        """They are saved under the names that the model's own `saver` gives them."""
        self._group = group
        self.names = _renamed_by(saver)
        self._positions = list(positions)
        self._step = tf.train.get_global_step()
        variables = tf.global_variables() + self._positions
        others = [each for each in saveable_objects() if not is_iterator(each)]
        # A checkpoint written without gradwire lacks our own variables, and still restores.
        self._own = [each for each in variables if each.op.name.startswith("gradwire_")]
        self._model = [each for each in variables if not each.op.name.startswith("gradwire_")]
        self._variables = {each.op.name: each for each in variables}
        specs = [spec for each in compat.objects_to_save(saveable_objects()) for spec in each.specs]
        self._others = [
            tf.io.serialize_tensor(spec.tensor) if spec.dtype == tf.variant else spec.tensor
            for spec in specs
        ]
        entries = [self._entry_of(each) for each in self._variables.values()]
        entries += [_Entry(spec.name, spec.slice_spec, spec.dtype.base_dtype) for spec in specs]
        self._save = _saving(entries)
        self._plain = self._renamed = Saveables(self._model + others, restores=True)
        if self.names:
            self._renamed = Saveables(self._model + others, self.names, restores=True)
        self._each_own = [Saveables([variable], restores=True) for variable in self._own]
        self.size = sum(
            (each.shape.num_elements() or 0) * each.dtype.size
            for each in variables
            if each.dtype.is_floating
        )
        """In bytes."""

    def _entry_of(self, variable: tf.Variable) -> _Entry:
        partition, name = compat.partition_of(variable), saved_name(variable, self.names)
        return _Entry(name, partition.spec if partition else "", variable.dtype.base_dtype)

    def snapshot(self, session: tf.Session) -> Snapshot:
        values, others = run_bare(session, [list(self._variables.values()), self._others])
        # A fetched value that does not own its memory may share that with the variable.
        arrays = [np.require(each, requirements="O") for each in values]
        return Snapshot(dict(zip(self._variables, arrays)), others, self._save)

    def restore(self, session: tf.Session, prefix: str, is_renamed: bool = True) -> None:
        shapes = require_variables(prefix, self._model, self.names if is_renamed else None)
        (self._renamed if is_renamed else self._plain).restore(session, prefix)
        for variable, alone in zip(self._own, self._each_own):
            if variable.op.name in shapes:
                alone.restore(session, prefix)

    def broadcast(self, session: tf.Session, own: Collection[str] = ()) -> None:
        """Only those that differ. Ranks that have drawn from one seed spare a slow link the model.

        The `own` variables may differ, and the caller sets them again.
        """
        if self._group.size == 1:
            return
        values = self.snapshot(session).variables
        digests = {name: _digest(values[name]) for name in values if PREFIX + name not in own}
        everyone = allgather_value(self._group, digests)
        common = sorted(set(digests).intersection(*everyone))
        names = [name for name in common if len({each[name] for each in everyone}) > 1]
        firsts = broadcast_arrays(self._group, [values[name] for name in names])
        if self._group.rank > 0:
            load_all(session, zip(map(self._variables.__getitem__, names), firsts))

    def forget_positions(self, session: tf.Session) -> None:
        run_bare(session, [variable.initializer for variable in self._positions])

    def positions(self, snapshot: Snapshot) -> List[int]:
        return [int(snapshot.variables[each.op.name]) for each in self._positions]

    def at_the_earliest(
        self, snapshot: Snapshot, step: int, positions: Sequence[Sequence[int]]
    ) -> Snapshot:
        """The snapshot at `step`, and at the earliest of all ranks' `positions`.

        A rank may be ahead, or have taken the batch of a step that the others have called off.
        """
        places = {each.op.name: min(at) for each, at in zip(self._positions, zip(*positions))}
        return snapshot.replacing(
            {**places, **({self._step.op.name: step} if self._step is not None else {})}
        )


def _digest(value: np.ndarray) -> bytes:
    content = pickle.dumps(value.tolist()) if value.dtype == object else value.tobytes()
    return hashlib.sha256(content).digest()[:16]


def saver_of(scaffold: Optional[tf.train.Scaffold]) -> Optional[tf.train.Saver]:
    """The model's own, which a monitored session would use."""
    savers = [scaffold and scaffold.saver, *tf.get_collection(tf.GraphKeys.SAVERS)]
    return next((each for each in savers if isinstance(each, tf.train.Saver)), None)


def saved_name(variable: tf.Variable, names: Optional[Names] = None) -> str:
    """The parts of a partitioned variable share one."""
    partition = compat.partition_of(variable)
    usual = str(partition.full_name if partition else variable.op.name)
    return (names or {}).get(variable.op.name, usual)


def _renamed_by(saver: Optional[tf.train.Saver]) -> Names:
    """A resume also needs the variables that it leaves out, whose names it may have given away."""
    listed, names = compat.names_in(saver), {}
    taken = set(listed.values())
    for variable in tf.global_variables():
        usual = saved_name(variable)
        name = listed.get(variable.op.name, f"unlisted/{usual}" if usual in taken else usual)
        if name != usual:
            names[variable.op.name] = name
    return names


def require_variables(
    prefix: str, variables: Sequence[tf.Variable], names: Optional[Names] = None
) -> Dict[str, List[int]]:
    """The shapes in a checkpoint by name, once it is known to suit `variables`."""
    with reading(prefix) as alias:
        shapes: Dict[str, List[int]] = tf.train.load_checkpoint(alias).get_variable_to_shape_map()
    for variable in variables:
        problem = _mismatch(variable, saved_name(variable, names), shapes)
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


def _mismatch(variable: tf.Variable, name: str, shapes: Dict[str, List[int]]) -> Optional[str]:
    partition = compat.partition_of(variable)
    shape = tf.TensorShape(partition.full_shape if partition else variable.shape)
    if name not in shapes:
        return f"it has no variable {name}"
    if not shape.is_compatible_with(shapes[name]):
        return f"its {name} has shape {tuple(shapes[name])}, not {shape}"
    return None
