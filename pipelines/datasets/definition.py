"""A data set's ops, copied out of the user's graph, seeded, and made alike on all ranks."""

import re
import zlib
from typing import Any, Dict, Iterable, List, Sequence, Set

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.graphs import op_of, upstream
from gradwire.user_code import is_users_file

DRAWS = re.compile(
    "Multinomial|(Parameterized)?TruncatedNormal|SampleDistortedBoundingBox(V2)?"
    "|Random(Gamma|PoissonV2|Shuffle|StandardNormal|Uniform|UniformInt)"
)
"""The ops that cc_ops/ops/draw_ops.cc stands in for."""

# Where the two seeds are among an op's inputs.
_SEEDED = {"Shuffle": 2, "ShuffleAndRepeat": 2, "Random": 0}

untraced = tf.autograph.experimental.do_not_convert


def kind_of(op_type: str) -> str:
    """`Batch` for `BatchDatasetV2`. Empty for an op that makes no data set."""
    found = re.fullmatch(r"(?:Experimental)?(\w+)Dataset(?:V\d)?", op_type)
    return found[1] if found else ""


class Definition:
    """`seed` serves the random ops and shuffles that have none.

    Attributes:
        root: the name of the data set's op.
        setup: the names of the ops that fill its tables and variables.
        followed: the model's variables that it reads.
        differing: the names of the constants that are not the same on all ranks.
    """

    def __init__(self, dataset: tf.data.Dataset, seed: int) -> None:
        self.options, self.element_spec = (
            dataset.options(),
            tf.data.experimental.get_structure(dataset),
        )
        if not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(self.element_spec)):
            dataset = dataset.map(untraced(lambda *parts: tuple(tf.nest.flatten(parts, True))))
        # Not every op says what its elements are, but this one does.
        root = tf.data.experimental.to_variant(dataset.shard(1, 0)).op
        self.root, self._graph = root.name, root.graph  # Its `py_func`s live as long as it does.
        ops = upstream([root])
        keys, collection = tf.GraphKeys, root.graph.get_collection
        self.followed = [each for each in collection(keys.GLOBAL_VARIABLES) if each.op in ops]
        variables = [each for each in collection(keys.LOCAL_VARIABLES) if each.op in ops]
        tables = [op for op in map(op_of, collection(keys.TABLE_INITIALIZERS)) if _fills(op, ops)]
        setup = [*(op_of(each.initializer) for each in [*self.followed, *variables]), *tables]
        self.setup = [op.name for op in setup]
        self._ops = {op.name: op for op in sorted(ops | upstream(setup), key=compat.build_order)}
        self.graph_def = tf.GraphDef(node=[op.node_def for op in self._ops.values()])
        self.graph_def.versions.CopyFrom(root.graph.graph_def_versions)
        self._functions: Dict[str, Any] = {}
        self._copy_functions(self.graph_def.node)
        bodies = [self.graph_def.node, *(each.node_def for each in self._functions.values())]
        self._draws = [node for body in bodies for node in body if DRAWS.fullmatch(node.op)]
        self._seed(bodies, seed)
        for node in self.graph_def.node:
            if "Map" in kind_of(node.op):
                body = self._functions[node.attr["f"].func.name].node_def
                body.add(name="gradwire_give_way", op="GradwireGiveWay")
        self.differing: Set[str] = set()
        self.do_functions_differ = False

    def fingerprint(self) -> int:
        return digest([np.array(_digests(n for n in self.graph_def.node if n.op == "Const"))])

    def inside(self, op: tf.Operation) -> List[tf.NodeDef]:
        """The nodes of the functions that an op calls, at any depth."""
        return [] if op.type == "Const" else self._inside(op.node_def)

    def place_of(self, name: str) -> str:
        """The line of the user's code that built an op. Empty for one of gradwire's own."""
        frames = self._ops[name].traceback if name in self._ops and name != self.root else ()
        return next(
            (f"{file}:{line}" for file, line, *_ in frames[::-1] if is_users_file(file)), ""
        )

    def align(self, group: Group) -> bool:
        """Returns whether the ranks have different data. All call it.

        Ranks that differ only in seeds, or in the order of a list, take those of rank 0.
        """
        if group.size == 1:
            return False
        constants = [node for node in self.graph_def.node if node.op == "Const"]
        inner = [node for each in self._functions.values() for node in each.node_def]
        seeds = [(node.attr["seed"].i, node.attr["seed2"].i) for node in self._draws]
        mine = _digests(constants), _digests(node for node in inner if node.op == "Const"), seeds
        tops, others, all_seeds = zip(*allgather_value(group, mine))
        self.do_functions_differ = len(set(others)) > 1 or len(set(map(len, tops))) > 1
        differing = [node for node, *digests in zip(constants, *tops) if len(set(digests)) > 1]
        unseeded = [node for node in differing if "seed" not in node.name.lower()]
        lists = [tf.make_ndarray(node.attr["value"].tensor) for node in unseeded]
        contents = tuple(digest([np.sort(values, None)]) for values in lists)
        # A mask that selects a rank's shard has the same elements on all, too.
        is_mask = bool(lists) and all(map(_is_mask, lists))
        are_others = len(set(allgather_value(group, contents))) > 1
        if self.do_functions_differ or are_others or any(allgather_value(group, is_mask)):
            self.differing = {node.name for node in differing}
            self.do_functions_differ |= any(each != seeds for each in all_seeds)
            return True
        values = [node.attr["value"].SerializeToString() for node in differing if group.rank == 0]
        for node, value in zip(differing, allgather_value(group, values)[0]):
            node.attr["value"].ParseFromString(value)
        for node, pair in zip(self._draws, all_seeds[0]):
            node.attr["seed"].i, node.attr["seed2"].i = pair
        return False

    def _copy_functions(self, nodes: Iterable[tf.NodeDef]) -> None:
        for node in nodes:
            node.device = ""
            if "_class" in node.attr:
                del node.attr["_class"]
            for name in _names_in(node):
                function = compat.function_named(self._graph, name)
                if function is not None and name not in self._functions:
                    self._functions[name] = self.graph_def.library.function.add()
                    self._functions[name].CopyFrom(function)
                    self._copy_functions(self._functions[name].node_def)

    def _inside(self, node: tf.NodeDef) -> List[tf.NodeDef]:
        called = [self._functions[name] for name in _names_in(node) if name in self._functions]
        nodes = [inner for function in called for inner in function.node_def]
        return [*nodes, *(deeper for inner in nodes for deeper in self._inside(inner))]

    def _seed(self, bodies: Sequence[Sequence[tf.NodeDef]], seed: int) -> None:
        for number, node in enumerate(self._draws, 1):
            node.attr["_kernel"].s, node.attr["_gradwire_draw"].i = b"gradwire_keyed", number
            if not node.attr["seed"].i and not node.attr["seed2"].i:
                node.attr["seed"].i, node.attr["seed2"].i = seed, number
        shuffles = [(node, body) for body in bodies for node in body if kind_of(node.op) in _SEEDED]
        for number, (node, body) in enumerate(shuffles, 1):
            names = [name.split(":")[0] for name in node.input[_SEEDED[kind_of(node.op)] :][:2]]
            pair = [each for each in body if each.name in names and each.op == "Const"]
            tensors = [each.attr["value"].tensor for each in pair]
            if len(pair) == 2 and not any(map(tf.make_ndarray, tensors)):
                for tensor, value in zip(tensors, (seed, number)):
                    tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))


def content_of(values: Any) -> bytes:
    array = np.asarray(values)
    return repr(array.tolist()).encode() if array.dtype == object else array.tobytes()


def digest(arrays: Iterable[np.ndarray]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(content_of(array), zlib.crc32(repr(array.shape).encode(), total))
    return total


def _fills(initializer: tf.Operation, ops: Set[tf.Operation]) -> bool:
    return any(op.op_def.is_stateful for op in upstream([initializer]) & ops)


def _names_in(node: tf.NodeDef) -> List[str]:
    """All that may name a function."""
    values = [node.attr[key] for key in sorted(node.attr)]
    return [node.op, *(each.name for one in values for each in [one.func, *one.list.func])]


def _digests(constants: Iterable[tf.NodeDef]) -> Sequence[int]:
    return tuple(zlib.crc32(node.attr["value"].tensor.SerializeToString()) for node in constants)


def _is_mask(values: np.ndarray) -> bool:
    return values.dtype != object and bool(np.isin(values, (0, 1)).all())
