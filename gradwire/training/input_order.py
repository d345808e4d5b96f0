"""Gives each example of an `input_fn` to one rank, although every rank calls that function.

Where the data set's graph shows that all ranks get the same batches, each keeps its share of them.
Where it shows different data, the function has sharded it, and each rank keeps all that it gets.
Where Python or timing decides, rank 0's batches count. The ranks compare digests, and rank 0 sends
a batch only to a rank that has read another.
"""

import contextlib
import copy
import inspect
import itertools
import re
import zlib
from typing import Any, Callable, Dict, Iterator, List, Optional, Set, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.graphs import downstream, recording_ops
from gradwire.models.randomness import GENERATORS
from gradwire.training import datasets
from gradwire.training.task import Task

Batch = List[np.ndarray]
"""The values of its tensors, flattened."""

_NO_BATCH = -1
_PLACE = {"rank", "size"}
_PARALLEL_MAPS = re.compile(".*(ParallelMap|MapAndBatch)Dataset")
_SELECTIONS = re.compile(".*(Filter|GroupBy|TakeWhile|IgnoreErrors|Unbatch|FlatMap).*Dataset")


class InputOrder:
    """Calls `input_fn` in the default graph. `context` is the shard and their number."""

    def __init__(self, task: Task, mode: str, context: Tuple[int, int] = (0, 1)) -> None:
        self._asked: Set[str] = set()
        with recording_ops() as self._ops, compat.noting_calls(self._asked):
            dataset = datasets.dataset_of(task, mode, *context)
        if self._asked >= _PLACE and mode != datasets.Modes.TRAIN:
            # Held-out batches are those of a job on one rank, whatever the function does by rank.
            self._asked.clear()
            with recording_ops() as self._ops, compat.noting_calls(set(), as_lone_rank=True):
                dataset = datasets.dataset_of(task, mode)
        self.dataset = _without_sloppiness(dataset, self._ops)
        self._nodes = list(compat.function_nodes(tf.get_default_graph()))
        self._globals: Dict[str, Any] = getattr(task.input_fn, "__globals__", {})
        self._has_own_data = False

    def align(self, group: Group) -> bool:
        """Returns whether all ranks are sure to get the same batches. All call it, before any run.

        Ranks that differ only in seeds, or in the order of a list, take those of rank 0.
        """
        if group.size == 1:
            return True
        constants = {op.name: op for op in self._ops if op.type == "Const"}
        inner = [node for node in self._nodes if node.op == "Const"]
        mine = {name: _digest_of(op.get_attr("value")) for name, op in constants.items()}
        in_functions = sorted(_digest_of(node.attr["value"].tensor) for node in inner)
        tops, others = zip(*allgather_value(group, (mine, in_functions)))
        names = {name for top in tops for name in top}
        differing = sorted(name for name in names if len({top.get(name) for top in tops}) > 1)
        is_repeatable = not self._is_left_to_run_time()
        if len(set(map(tuple, others))) > 1 or any(set(top) != names for top in tops):
            self._has_own_data = True
        elif differing:
            unseeded = [constants[name] for name in differing if "seed" not in name.lower()]
            lists = [tf.make_ndarray(constant.get_attr("value")) for constant in unseeded]
            contents = [digest([np.sort(values, None)]) for values in lists]
            is_reordered = len(set(allgather_value(group, tuple(contents)))) == 1
            # A mask that selects a rank's shard has the same elements on all, too.
            self._has_own_data = not is_reordered or bool(lists and all(map(_is_mask, lists)))
        if differing and not self._has_own_data:
            ops = [constants[name] for name in differing]
            values = [op.get_attr("value").SerializeToString() for op in ops if group.rank == 0]
            for op, value in zip(ops, allgather_value(group, values)[0]):
                _set_value(op, value)
        return all(allgather_value(group, is_repeatable and not self._has_own_data))

    def is_sharded(self, batches: Iterator[Batch], group: Group) -> Tuple[bool, Iterator[Batch]]:
        """For ranks that `align` is not sure of. It reads a batch, and returns them all again."""
        with compat.noting_calls(self._asked):
            first = next(batches, None)
        # Only its questions, or a constant of its module, show that Python code takes a shard.
        ranks = _names_of(group.rank, self._globals)
        has_asked = self._asked >= _PLACE or any(op.type == "HorovodRank" for op in self._ops)
        mine = digest(first), self._has_own_data or has_asked, ranks
        digests, are_own, names = zip(*allgather_value(group, mine))
        is_sharded = len(set(digests)) > 1 and (any(are_own) or bool(set.intersection(*names)))
        return is_sharded, batches if first is None else itertools.chain([first], batches)

    def _is_left_to_run_time(self) -> bool:
        nodes = [*self._nodes, *(op.node_def for op in self._ops if op.type != "Const")]
        if any("PyFunc" in node.op or node.op == "HorovodRank" for node in nodes):
            return True
        if any("sloppy" in each.name and any(each.attr["value"].tensor.bool_val) for each in nodes):
            return True  # Within a function, which cannot be edited.
        # Threads take random numbers as they come, and a later op may select by the result.
        later = downstream(op for op in self._ops if _PARALLEL_MAPS.fullmatch(op.type))
        has_draws = any(GENERATORS.fullmatch(node.op) for node in self._nodes)
        return has_draws and any(_SELECTIONS.fullmatch(op.type) for op in later)


def read_batches(session: tf.Session, tensors: List[tf.Tensor]) -> Iterator[Batch]:
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield session.run(tensors)


def dealt(
    batches: Iterator[Batch], group: Group, on_sending: Callable[[], None] = lambda: None
) -> Iterator[Optional[Batch]]:
    """Every nth of rank 0's batches. The last round may give a rank None.

    In each round, every rank either takes the next or calls `leave`, which ends it for all.
    """
    while True:
        window = [next(batches, None) for _ in range(group.size)]
        checked = [each if group.rank in (0, place) else None for place, each in enumerate(window)]
        rows = allgather_value(group, list(map(digest, checked)))
        if not all(rows) or rows[0][0] == _NO_BATCH:
            return
        lacking = [rank for rank, row in enumerate(rows) if row[rank] != rows[0][rank]]
        if lacking:
            on_sending()
            mine = {rank: window[rank] for rank in lacking} if group.rank == 0 else {}
            window[group.rank] = allgather_value(group, mine)[0].get(group.rank, window[group.rank])
        yield window[group.rank]


def leave(group: Group) -> None:
    allgather_value(group, [])


def digest(batch: Optional[Batch]) -> int:
    if batch is None:
        return _NO_BATCH
    total = 0
    for array in map(np.asarray, batch):
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        total = zlib.crc32(content, zlib.crc32(repr(array.shape).encode(), total))
    return total


def _without_sloppiness(dataset: tf.data.Dataset, ops: List[tf.Operation]) -> tf.data.Dataset:
    """Examples that come as they are ready would differ between the ranks, and after a resume."""
    for op in ops:
        if op.type.endswith("ParallelInterleaveDataset"):
            _set_value(op.inputs[-3].op, tf.make_tensor_proto(False).SerializeToString())
    options = copy.deepcopy(dataset.options())
    if options.experimental_deterministic is not False:
        return dataset
    # Options can only be added to, so they go on a copy that has none.
    options.experimental_deterministic, tools = True, tf.data.experimental
    bare = tools.from_variant(tools.to_variant(dataset), tools.get_structure(dataset))
    return bare.with_options(options)


def _set_value(constant: tf.Operation, serialized: bytes) -> None:
    value = tf.AttrValue()
    value.tensor.ParseFromString(serialized)
    compat.set_attr(constant, "value", value)


def _digest_of(proto: Any) -> int:
    return zlib.crc32(proto.SerializeToString())


def _is_mask(values: np.ndarray) -> bool:
    return values.dtype != object and bool(np.isin(values, (0, 1)).all())


def _names_of(number: int, module: Dict[str, Any]) -> Set[str]:
    """Among a module's constants, and the fields of its dicts and objects."""
    values = dict(module)
    for name, holder in module.items():
        if not inspect.ismodule(holder):
            fields = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            values.update({f"{name}.{key}": fields[key] for key in fields if isinstance(key, str)})
    return {name for name, value in values.items() if type(value) is int and value == number}
