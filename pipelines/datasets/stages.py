"""Cuts a data set into a *head*, which is read in order, and *maps*, which any rank can apply.

A one-to-one map commutes with a shuffle, a repeat and a batch, since those only count elements. So
the head does all of that to the raw elements, and one element of the head becomes one batch.

Buckets, a cache and what follows a filter do not commute. The maps before them are then a stage of
their own, which is applied to chunks of raw elements. The rest is a second stage, whose head reads
the results of all chunks.

Every data set here is one of flat tuples, as the ops see it.
"""

import collections
import itertools
import re
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Sequence, Set, Tuple

import tensorflow.compat.v1 as tf
from tensorflow.compat.v1.data import Dataset

from gradwire import compat
from gradwire.graphs import upstream
from gradwire.pipelines.datasets.definition import DRAWS, Definition, kind_of, untraced
from gradwire.pipelines.datasets.random_state import has_own_state

Maps = Callable[[Dataset], Dataset]
Specs = Tuple[tf.TensorSpec, ...]

_MAPS = {"Map", "ParallelMap", "MapAndBatch", "ParseExample"}
_SELECTIONS = {"Filter", "IgnoreErrors"}
_ORDERS = {"Shuffle", "ShuffleAndRepeat", "Repeat", "Take", "Skip", "Shard"}
_BATCHES = {"Batch", "PaddedBatch", "DenseToSparseBatch"}
_STATEFUL_PYTHON = {"PyFunc", "EagerPyFunc"}
_LINES = {"TextLine", "TFRecord", "FixedLengthRecord", "MatchingFiles"}

# With these, a function's result depends on the calls before it.
_HISTORY = re.compile(
    "Assign.*|ResourceScatter.*|CountUpTo|Queue.*|Iterator.*|ReaderRead.*|LookupTableInsert.*"
    "|Horovod.*|.*CandidateSampler"
)
# With these, reading is too costly to repeat on every rank.
_COSTLY = re.compile(
    ".*PyFunc.*|(Experimental|Parallel)?(Map|MapAndBatch|CSV)Dataset|Decode.*|Parse.*|ReadFile"
)
_PARALLEL = re.compile(".*(Parallel|MapAndBatch).*Dataset.*")

_CHUNK, _CHUNK_OF_IMAGES = 256, 16
# From so many columns, slicing a table costs more than finding its rows by their numbers.
_MANY_COLUMNS = 8


class Stage(NamedTuple):
    head: Dataset
    bases: Tuple[tf.Operation, ...]
    """The user's ops that the head reads."""
    maps: Optional[Maps] = None
    ops: Tuple[tf.Operation, ...] = ()
    """The user's ops that `maps` repeats."""
    is_grouped: bool = False
    """An element of the head has many raw ones."""
    is_reordered: bool = False
    selects: bool = False
    is_chunked: bool = False

    def then(self, op: tf.Operation, step: Maps) -> "Stage":
        maps = self.maps or _same
        return self._replace(maps=lambda data: step(maps(data)), ops=(*self.ops, op))


class Planner:
    """Imports a definition into the default graph, where it builds the stages."""

    def __init__(self, definition: Definition, may_gather: bool) -> None:
        self._definition, self._may_gather = definition, may_gather
        tf.import_graph_def(definition.graph_def, name="")
        self.root = tf.get_default_graph().get_operation_by_name(definition.root)
        self._spacers = {self.root}
        types = self.types_in(upstream([self.root]))
        self._has_nested = "RaggedTensorToVariant" in types or "WindowDataset" in types
        for op in sorted(upstream([self.root]), key=compat.build_order):
            self._put_in_order(op)
        self._twins: Set[Tuple[int, int]] = set()
        self._keep_twins_together()

    def types_in(self, ops: Iterable[tf.Operation]) -> List[str]:
        return [
            name for op in ops for name in [op.type, *(n.op for n in self._definition.inside(op))]
        ]

    def is_plain(self, ops: Iterable[tf.Operation]) -> bool:
        """Whether every rank can run them, at little cost and with the same result."""
        return not any(
            any(_COSTLY.fullmatch(name) or _HISTORY.fullmatch(name) for name in self.types_in([op]))
            or self.is_left_to_timing(op)
            or (kind_of(op.type) == "Cache" and tf.get_static_value(op.inputs[1]) != b"")
            for op in ops
        )

    def is_left_to_timing(self, op: tf.Operation) -> bool:
        """What `_put_in_order` cannot mend, since it is inside a function."""
        nodes, types = self._definition.inside(op), self.types_in([op])
        constants = [node.attr["value"].tensor for node in nodes if "sloppy" in node.name]
        threads = types[1:] if kind_of(op.type) in _MAPS else types
        is_race = any(map(_PARALLEL.fullmatch, threads)) and any(map(DRAWS.fullmatch, types))
        return is_race or any(any(tensor.bool_val) for tensor in constants)

    def is_parallel(self, stage: Stage) -> bool:
        return any(map(_PARALLEL.fullmatch, self.types_in(upstream(stage.bases))))

    def whole(self, op: tf.Operation) -> Stage:
        return Stage(flat(op), (op,))

    def stage_of(self, op: tf.Operation, may_select: bool = False) -> Stage:
        kind, parents = kind_of(op.type), [each.op for each in op.inputs]
        is_table = len(parents) >= _MANY_COLUMNS and all(each.type == "Const" for each in parents)
        if kind == "TensorSlice" and is_table and self._may_gather:
            return _by_row_numbers(op)
        if kind == "Zip" and all(map(_specs_of, parents)):
            parts = list(map(self.stage_of, parents))
            can_travel = all(self._can_travel(specs_in(part.head)) for part in parts)
            return _zipped(parts) if can_travel and any(x.maps for x in parts) else self.whole(op)
        is_known = kind in _MAPS | _ORDERS | _BATCHES or (may_select and kind in _SELECTIONS)
        if not is_known or not _specs_of(parents[0]) or not self._is_pure(op):
            return self.whole(op)
        inner = self.stage_of(parents[0], may_select)
        if not self._can_travel(specs_in(inner.head)):
            return self.whole(op)
        return _continued(inner, op, op in self._spacers) or self.whole(op)

    def first_stage(self) -> Optional[Stage]:
        """The maps before the last op that does not commute, if what follows them is plain."""
        bases, op = self.stage_of(self.root).bases, self.root
        later: List[tf.Operation] = []
        while len(bases) == 1 and op.inputs and _specs_of(op):
            if op in upstream(bases):
                if kind_of(op.type) in _MAPS | _SELECTIONS:
                    stage = self.stage_of(op, may_select=True)
                    has_maps = any(kind_of(each.type) in _MAPS for each in stage.ops)
                    if has_maps and self._can_travel(_specs_of(op)):
                        return _in_chunks(stage, later[::-1])
                is_unary = sum(bool(kind_of(each.op.type)) for each in op.inputs) == 1
                # The errors that it is to ignore would be raised in the stage before it.
                if not (is_unary and self.is_plain([op])) or kind_of(op.type) == "IgnoreErrors":
                    break
            later.append(op)
            op = op.inputs[0].op
        return None

    def second_stage(self, first: Stage, chunks: Dataset) -> Stage:
        """`chunks` has what `first` makes in one pass, without the chunks' numbers."""
        last = first.ops[-1]
        rows = chunks.flat_map(untraced(lambda *columns: _rows(columns, _specs_of(last))))
        users = list(upstream([self.root]).intersection(last.outputs[0].consumers()))
        compat.replace_uses(last.outputs[0], variant_of(rows), users)
        return self.stage_of(self.root)

    def _seeds_in(self, ops: Iterable[tf.Operation]) -> List[Tuple[int, int]]:
        nodes = [node for op in ops for node in self._definition.inside(op)]
        return [(n.attr["seed"].i, n.attr["seed2"].i) for n in nodes if DRAWS.fullmatch(n.op)]

    def _keep_twins_together(self) -> None:
        """Ops with equal seeds draw alike only among the maps of one stage, or all in a head."""
        everywhere = collections.Counter(self._seeds_in(upstream([self.root])))
        while any(count > 1 for count in everywhere.values()):
            stages = filter(None, [self.first_stage(), self.stage_of(self.root)])
            counts = [collections.Counter(self._seeds_in(set(stage.ops))) for stage in stages]
            parted = {pair for each in counts for pair in each if each[pair] < everywhere[pair]}
            if not parted:
                return
            self._twins |= parted

    def _put_in_order(self, op: tf.Operation) -> None:
        kind, nodes = kind_of(op.type), self._definition.inside(op)
        if kind in ("Map", "ParallelMap") and not any(map(_is_source, nodes)):
            # `StopIteration` in its function is then an error, and not the end of the data.
            compat.set_attr(op, "preserve_cardinality", tf.AttrValue(b=True))
        if op.type.endswith("ParallelInterleaveDataset"):
            compat.replace_input(op, len(op.inputs) - 3, tf.constant(False))  # Not sloppy.
        elif kind in ("ParallelMap", "MapAndBatch") and (
            self._seeds_in([op]) or self._has_state(op)
        ):
            # If it stays in a head, its threads would take the numbers as they come.
            place = len(op.inputs) - (1 if kind == "ParallelMap" else 2)
            compat.replace_input(op, place, tf.constant(1, op.inputs[place].dtype))
        elif kind == "Prefetch":  # The transport reads ahead, and knows how far.
            before = tf.data.experimental.from_variant(op.inputs[0], _specs_of(op))
            spacer = variant_of(before.shard(1, 0))
            self._spacers.add(spacer.op)
            compat.replace_uses(op.outputs[0], spacer)

    def _is_pure(self, op: tf.Operation) -> bool:
        """Whether its function gives the same on any rank.

        Python code that is marked stateful may count on the order of its calls, unless the user
        has made those parallel, and it has no state that can be found.
        """
        is_parallel = bool(_PARALLEL.fullmatch(op.type))
        for node in self._definition.inside(op):
            if node.op in _STATEFUL_PYTHON and not is_parallel:
                return False
            if _HISTORY.fullmatch(node.op) or kind_of(node.op) or _is_source(node):
                return False
        return not self._has_state(op) and self._twins.isdisjoint(self._seeds_in([op]))

    def _has_state(self, op: tf.Operation) -> bool:
        nodes = [node for node in self._definition.inside(op) if node.op in _STATEFUL_PYTHON]
        return any(has_own_state(compat.python_function_of(node)) for node in nodes)

    def _can_travel(self, specs: Specs) -> bool:
        """Of what TensorFlow hides in a variant, only a sparse tensor can be serialised."""
        return not self._has_nested or all(spec.dtype != tf.variant for spec in specs)


def _is_source(node: tf.NodeDef) -> bool:
    """Whether it reads data of its own, whose end is that of the data set."""
    has_input = any(not name.startswith("^") for name in node.input)
    is_reader = node.op.startswith(("IteratorGetNext", "QueueDequeue", "ReaderRead"))
    return is_reader or (node.op in _STATEFUL_PYTHON and not has_input)


def flat(op: tf.Operation) -> Dataset:
    return tf.data.experimental.from_variant(op.outputs[0], _specs_of(op))


def variant_of(dataset: Dataset) -> tf.Tensor:
    return tf.data.experimental.to_variant(dataset)


def specs_in(dataset: Dataset) -> Specs:
    return tuple(tf.nest.flatten(tf.data.experimental.get_structure(dataset)))


def again(op: tf.Operation, dataset: Dataset, keeps_form: bool = False) -> Dataset:
    """`op` on other elements. An op that `keeps_form` gives elements like those that it takes."""
    specs = specs_in(dataset) if keeps_form else _specs_of(op)
    return _built(op.type, [variant_of(dataset), *op.inputs[1:]], dict(op.node_def.attr), specs)


def _built(
    op_type: str, inputs: List[tf.Tensor], attributes: Dict[str, Any], specs: Specs
) -> Dataset:
    values = tf.AttrValue.ListValue
    attributes["output_shapes"] = tf.AttrValue(
        list=values(shape=[s.shape.as_proto() for s in specs])
    )
    if "output_types" in attributes:
        types = values(type=[spec.dtype.as_datatype_enum for spec in specs])
        attributes["output_types"] = tf.AttrValue(list=types)
    graph = tf.get_default_graph()
    return flat(graph.create_op(op_type, inputs, [tf.variant], attrs=attributes))


def _continued(stage: Stage, op: tf.Operation, is_spacer: bool) -> Optional[Stage]:
    """`stage` and then `op`. None if that has to run in a head, with all that is before it."""
    kind = kind_of(op.type)
    if kind in _MAPS:
        # Else TensorFlow fuses a shuffle before the map with a repeat after it, in a new order.
        stage = stage._replace(head=stage.head.shard(1, 0))
        if kind != "MapAndBatch":
            return stage.then(op, lambda data: _mapped(op, data))
        size, _, drops = op.inputs[-3:]
        batched = stage.then(op, lambda data: _mapped(op, data).batch(size, drops))
        return None if stage.selects else _grouped(batched, size, drops)
    if not stage.maps:
        return None
    if is_spacer:
        return stage._replace(head=stage.head.shard(1, 0))
    if kind in _SELECTIONS:
        if kind == "IgnoreErrors":
            if stage.is_grouped or stage.is_reordered:  # A lost element would move the others.
                return None
            stage = stage._replace(head=again(op, stage.head, keeps_form=True))
        return stage.then(op, lambda data: again(op, data))._replace(selects=True)
    if stage.selects:
        return None
    if kind in _ORDERS:
        return stage._replace(head=again(op, stage.head, keeps_form=True), is_reordered=True)
    drops = op.inputs[-1] if op.type.endswith("V2") else False
    return _grouped(stage.then(op, lambda data: again(op, data)), op.inputs[1], drops)


def _mapped(op: tf.Operation, data: Dataset) -> Dataset:
    """With no thread of its own."""
    kind, specs = kind_of(op.type), _specs_of(op)
    if kind == "ParseExample":
        return again(op, data)
    if kind == "MapAndBatch":
        specs = tuple(tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in specs)
    attributes = {key: op.node_def.attr[key] for key in ("f", "Targuments", "output_types")}
    attributes["preserve_cardinality"] = tf.AttrValue(b=True)
    captured = op.inputs[1 : 1 + len(op.get_attr("Targuments"))]
    return _built("MapDataset", [variant_of(data), *captured], attributes, specs)


def _grouped(stage: Stage, size: Any, drops: Any) -> Stage:
    """The head gives groups of `size` elements, and the maps are applied within each."""
    specs, maps = specs_in(stage.head), stage.maps or _same

    def within(groups: Dataset) -> Dataset:
        return groups.flat_map(untraced(lambda *columns: maps(_rows(columns, specs))))

    return stage._replace(head=_boxed(stage.head).batch(size, drops), maps=within, is_grouped=True)


def _in_chunks(stage: Stage, later: List[tf.Operation]) -> Optional[Stage]:
    """A chunk gives its number within its pass, and then columns. The ops `later` follow it."""
    kinds = [kind_of(op.type) for op in later]
    takes = [place for place, kind in enumerate(kinds) if "Take" in kind]
    if takes and any("Repeat" in kind for kind in kinds[takes[0] :]):
        return None  # The rest of each pass would be made for nothing.
    has_images = any((spec.shape.ndims or 0) >= 3 for spec in _specs_of(stage.ops[-1]))
    size = 1 if stage.is_grouped else _CHUNK_OF_IMAGES if has_images else _CHUNK

    def gathered(data: Dataset) -> Dataset:
        boxed = _boxed(data)
        blank = tuple(tf.zeros([0, *spec.shape], spec.dtype) for spec in specs_in(boxed))
        return boxed.batch(size).concatenate(Dataset.from_tensors(blank)).take(1)

    chunks = _grouped(stage.then(stage.ops[-1], gathered), size, False)
    numbered = _zipped([Stage(Dataset.range(2**62), ()), chunks])
    # A shuffle in the head takes new seeds whenever a later op starts it again, so those ops start
    # the chunks again as often. With a buffer of one, they keep the chunks' order.
    head = numbered.head
    for op in itertools.takewhile(lambda op: kind_of(op.type) != "Cache", later):
        if "Shuffle" in op.type:
            inputs = [variant_of(head), tf.constant(1, tf.int64), *op.inputs[2:]]
            head = _built(op.type, inputs, dict(op.node_def.attr), specs_in(head))
        else:
            head = again(op, head, keeps_form=True) if "Repeat" in op.type else head.shard(1, 0)
    return numbered._replace(head=head, is_chunked=True)


def _zipped(parts: List[Stage]) -> Stage:
    def joined(datasets: Iterable[Dataset]) -> Dataset:
        return flat(variant_of(Dataset.zip(tuple(datasets))).op)

    def maps(data: Dataset) -> Dataset:
        def of_element(*values: tf.Tensor) -> Dataset:
            left = iter(values)
            own = [tuple(next(left) for _ in specs_in(part.head)) for part in parts]
            alone = map(Dataset.from_tensors, own)
            return joined((part.maps or _same)(each) for part, each in zip(parts, alone))

        return data.flat_map(untraced(of_element))

    heads, bases, _, ops, are_grouped, *_ = zip(*parts)
    # An error in one part would let the others run ahead, so it counts as reordered.
    return Stage(joined(heads), sum(bases, ()), maps, sum(ops, ()), any(are_grouped), True)


def _by_row_numbers(op: tf.Operation) -> Stage:
    def rows_at(numbers: tf.Tensor) -> Dataset:
        return Dataset.from_tensor_slices(tuple(tf.gather(each, numbers) for each in op.inputs))

    def maps(data: Dataset) -> Dataset:
        return data.batch(_CHUNK).flat_map(untraced(rows_at))

    return Stage(Dataset.range(op.inputs[0].shape[0].value), (op,), maps, (op,))


def _same(data: Dataset) -> Dataset:
    return data


def _is_regular(spec: tf.TensorSpec) -> bool:
    return bool(spec.shape.is_fully_defined() and spec.dtype != tf.variant)


def _boxed(data: Dataset) -> Dataset:
    """With a string in place of each value that `batch` cannot stack."""
    specs = specs_in(data)

    def box(*values: tf.Tensor) -> Tuple[tf.Tensor, ...]:
        pairs = zip(values, map(_is_regular, specs))
        return tuple(each if fits else tf.io.serialize_tensor(each) for each, fits in pairs)

    return data if all(map(_is_regular, specs)) else data.map(untraced(box))


def _rows(columns: Sequence[tf.Tensor], specs: Specs) -> Dataset:
    """Undoes `_boxed` and `batch`."""

    def unbox(*values: tf.Tensor) -> Tuple[tf.Tensor, ...]:
        pairs = zip(values, specs)
        return tuple(x if _is_regular(spec) else parsed(x, spec) for x, spec in pairs)

    rows = Dataset.from_tensor_slices(tuple(columns))
    return rows if all(map(_is_regular, specs)) else rows.map(untraced(unbox))


def parsed(serialized: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    tensor = tf.io.parse_tensor(serialized, spec.dtype)
    tensor.set_shape(spec.shape)
    return tensor


def _specs_of(op: tf.Operation) -> Specs:
    """Of an op's elements. Empty if it does not say."""
    names = {each.name for each in op.op_def.attr}
    if kind_of(op.type) in _LINES:
        return (tf.TensorSpec([], tf.string),)
    if not kind_of(op.type) or "output_shapes" not in names:
        return ()
    types = op.get_attr("output_types" if "output_types" in names else "Toutput_types")
    return tuple(map(tf.TensorSpec, op.get_attr("output_shapes"), types))
