"""Runs a stage of a data set, in a session of its own."""

import contextlib
import hashlib
import queue
import re
import time
import weakref
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.compat.v1.data import Dataset

from gradwire import cc_ops, compat
from gradwire.errors import DataError
from gradwire.graphs import host_only, op_of, upstream
from gradwire.pipelines.datasets.definition import Definition, kind_of, untraced
from gradwire.pipelines.datasets.random_state import Generators
from gradwire.pipelines.datasets.stages import (
    Planner,
    Stage,
    again,
    parsed,
    specs_in,
    variant_of,
)
from gradwire.pipelines.transport.stream import Block
from gradwire.user_code import is_users_file

BOOKMARK_SECONDS = 120.0
_LONGEST_NAME = 300


class Bookmark(NamedTuple):
    """The state of a head's iterator after so many elements, which a resume need not read."""

    elements: int
    state: bytes


def portable(spec: tf.TensorSpec) -> tf.DType:
    """A sparse tensor leaves a session as a string."""
    return tf.string if spec.dtype == tf.variant else spec.dtype


def restored(values: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]) -> List[tf.Tensor]:
    tensors = [parsed(x, spec) if spec.dtype == tf.variant else x for x, spec in zip(values, specs)]
    for tensor, spec in zip(tensors, specs):
        tensor.set_shape(spec.shape)
    return tensors


class _Reader(NamedTuple):
    start: tf.Operation
    fed: List[tf.Tensor]
    fetched: List[tf.Tensor]
    iterator: tf.Tensor


class Program:
    """The ops that read a stage's head, and that apply its maps on so many threads at once."""

    def __init__(
        self, stage: Stage, planner: Planner, definition: Definition, threads: int
    ) -> None:
        self.stage, self.definition, self.threads = stage, definition, threads
        self.graph = tf.get_default_graph()
        self.reads_in_python, self.maps_in_python = (
            any("PyFunc" in name for name in planner.types_in(ops))
            for ops in (upstream(stage.bases), stage.ops)
        )
        self.is_inline = threads == 1 or not planner.is_parallel(stage)
        self.head = _reader_of(stage.head.with_options(_options_for_head(definition.options)))
        iterator, self.fed_state = self.head.iterator, tf.placeholder(tf.string, [])
        self.end = tf.raw_ops.DestroyResourceOp(resource=iterator)
        self.state = tf.io.serialize_tensor(tf.raw_ops.SerializeIterator(resource_handle=iterator))
        state = tf.io.parse_tensor(self.fed_state, tf.variant)
        self.restore = tf.raw_ops.DeserializeIterator(resource_handle=iterator, serialized=state)
        self.makers: List[_Reader] = []
        self.specs = specs_in(stage.head)
        if stage.maps is not None:
            self._add_makers(stage.maps)

    def _add_makers(self, maps: Callable[[Dataset], Dataset]) -> None:
        """Each has an iterator that lasts, since a new one would build its functions' kernels anew.

        It finds its next raw element in a staging area, under its own number.
        """
        raw = self.specs
        dtypes, indices = list(map(portable, raw)), list(range(len(raw)))
        area = {"dtypes": dtypes, "shared_name": self.graph.unique_name("gradwire_raw")}

        def made(maker: tf.Tensor) -> Dataset:
            values = tf.raw_ops.MapUnstage(key=maker, indices=indices, **area)
            return maps(Dataset.from_tensors(tuple(restored(values, raw))))

        model = Dataset.range(0).flat_map(untraced(made))
        self.specs = specs_in(model)
        for maker in map(np.int64, range(self.threads)):
            key, *values = (tf.placeholder(dtype) for dtype in [tf.int64, *dtypes])
            put = tf.raw_ops.MapStage(key=maker, indices=indices, values=values, **area)
            ready = [put, cc_ops.load().gradwire_key_draws(key)]
            dataset = again(variant_of(model).op, Dataset.from_tensors(maker).repeat())
            self.makers.append(_reader_of(dataset, ready)._replace(fed=[key, *values]))


def _options_for_head(own: tf.data.Options) -> tf.data.Options:
    """It is optimised as the whole data set would be, since that decides a shuffle's order."""
    options = tf.data.Options()
    for name in ("apply_default_optimizations", "noop_elimination", "shuffle_and_repeat_fusion"):
        value = getattr(own.experimental_optimization, name)
        if value is not None:
            setattr(options.experimental_optimization, name, value)
    options.experimental_optimization.autotune = False
    return options


def _reader_of(dataset: Dataset, after: Optional[List[tf.Operation]] = None) -> _Reader:
    """With `after` it is a maker's, which is not optimised and runs on the calling thread."""
    specs = specs_in(dataset)
    form = {"output_types": [s.dtype for s in specs], "output_shapes": [s.shape for s in specs]}
    iterator = tf.raw_ops.IteratorV2(shared_name="", container="", **form)
    variant = variant_of(dataset if after else compat.optimized(dataset))
    start = tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator)
    with tf.control_dependencies(after):
        values = tf.raw_ops.IteratorGetNextSync(iterator=iterator, **form)
    fetched = [
        tf.io.serialize_tensor(each) if each.dtype == tf.variant else each for each in values
    ]
    return _Reader(start, [], fetched, iterator)


class Running:
    """A program's session, which ends with the last reference to it.

    Args:
        python_state: what Python code in the head draws from.
        model: the session whose variables the data set follows.
    """

    def __init__(
        self,
        program: Program,
        python_state: Generators,
        model: Optional[tf.Session],
        feeds: Optional[Dict[tf.Tensor, Any]] = None,
    ) -> None:
        self._program, self._python_state, self.model = program, python_state, model
        config = host_only(use_per_session_threads=True)
        config.inter_op_parallelism_threads = program.threads + 2  # Reading blocks one.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = session = tf.Session(graph=program.graph, config=config)
        try:
            for name in program.definition.setup:
                session.run(name)
            self._follow_model()
            session.run([each.start for each in [program.head, *program.makers]], feeds)
        except tf.errors.OpError as error:
            raise DataError(f"The data set cannot be opened: {_cause_of(error)}") from None
        # A generator is told of its end, which must not wait until Python has gone.
        if program.reads_in_python or feeds:
            weakref.finalize(self, session.run, program.end)
        self._next = compat.as_function(session, [], program.head.fetched, (), program.is_inline)
        self._makers: "queue.SimpleQueue[Any]" = queue.SimpleQueue()
        for each in program.makers:
            self._makers.put((each.start, compat.as_function(session, each.fed, each.fetched)))
        self._count, self._is_peeking, self._has_ended = 0, False, False
        self._kept: Dict[int, Block] = {}
        self._made: Dict[Tuple[int, ...], Block] = {}
        self.has_maps = bool(program.makers)
        self._error: Optional[DataError] = None
        self.bookmarks: Optional[List[Bookmark]] = None
        """It starts from one of these if it can, and keeps its latest two there."""
        self._marked_at = time.monotonic()

    @contextlib.contextmanager
    def peeking(self) -> Iterator[None]:
        """What is read or made within is kept for when it is needed."""
        self._is_peeking = True
        try:
            yield
        finally:
            self._is_peeking = False

    def read(self, index: int) -> Optional[Block]:
        """The head's element of that index, which is above the earlier ones. None past the end."""
        found = self._kept.get(index)
        if self.bookmarks is not None and not self._has_ended:
            self._use_bookmarks(self.bookmarks, index)
        while self._count <= index and not self._has_ended:
            found = self._read_next()
            if found is not None:
                if self._is_peeking:
                    self._kept[self._count] = found
                self._count += 1
        if found is None and self._error is not None:
            raise self._error
        return found

    def make(self, raw: Block, *key: int) -> Block:
        """Its random numbers follow from `key`."""
        if not self.has_maps or key in self._made:
            return self._made.get(key, raw)
        seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")
        start, function = self._makers.get()

        def run(arrays: Sequence[np.ndarray]) -> List[np.ndarray]:
            is_python = self._program.maps_in_python
            try:
                with Generators.seeded(seed).in_use() if is_python else contextlib.nullcontext():
                    return list(map(np.asarray, function(np.array(seed), *arrays)))
            except tf.errors.OpError:
                self._session.run(start)  # It has stopped in the middle of an element.
                raise

        try:
            block = Block(run(raw.arrays))
        except tf.errors.OpError as error:
            stage = self._program.stage
            row = _failing_row(run, raw.arrays) if stage.is_grouped else None
            columns = [each for each in raw.arrays if each.ndim and row is not None]
            element = [np.asarray(x[row]) for x in columns] if stage.is_grouped else raw.arrays
            explained = self._explain(error, stage.ops, element)
            if row is None or not stage.is_chunked:
                raise explained from None
            # The data set may end before it needs that row.
            block = Block(run([x[:row] if x.ndim else x for x in raw.arrays]), explained)
        finally:
            self._makers.put((start, function))
        if self._is_peeking:
            self._made[key] = block
        return block

    def _use_bookmarks(self, bookmarks: List[Bookmark], index: int) -> None:
        program, run = self._program, self._session.run
        for mark in bookmarks[::-1]:
            if self._count == 0 < mark.elements <= index:
                try:
                    run(program.restore, {program.fed_state: mark.state})
                    self._count = mark.elements
                except tf.errors.OpError:  # It is that of another data set.
                    run(program.head.start)
        if time.monotonic() > self._marked_at + BOOKMARK_SECONDS:
            # TensorFlow cannot save an iterator with random ops, or one of over 2 GB.
            with contextlib.suppress(tf.errors.OpError):
                bookmarks[:] = [*bookmarks[-1:], Bookmark(self._count, run(program.state))]
            self._marked_at = time.monotonic()

    def _read_next(self) -> Optional[Block]:
        self._follow_model()
        is_python = self._program.reads_in_python
        try:
            with self._python_state.in_use() if is_python else contextlib.nullcontext():
                return Block(list(map(np.asarray, self._next())))
        except tf.errors.OpError as error:
            self._has_ended = True
            if not isinstance(error, tf.errors.OutOfRangeError):
                ops = sorted(upstream(self._program.stage.bases), key=compat.build_order)
                self._error = self._explain(error, ops, ())
            return None

    def _follow_model(self) -> None:
        if self.model is not None:
            for variable in self._program.definition.followed:
                initializer, value = op_of(variable.initializer), self.model.run(variable)
                self._session.run(initializer.name, {initializer.inputs[1].name: value})

    def _explain(
        self, error: tf.errors.OpError, ops: Sequence[tf.Operation], element: Sequence[np.ndarray]
    ) -> DataError:
        definition, named = self._program.definition, re.findall(r"{{node ([^}]+)}}", error.message)
        ops = [op for op in ops if kind_of(op.type) and definition.place_of(op.name)]
        guilty = [op for op in ops if any(node.name in named for node in definition.inside(op))]
        places = dict.fromkeys(definition.place_of(op.name) for op in guilty or ops[-1:])
        names = ", ".join(filter(None, map(_name_of, element[:3])))
        where = f" at {' or '.join(places)}" * bool(places) + f", on the element {names}" * bool(
            names
        )
        return DataError(f"The data set failed{where}: {_cause_of(error)}")


def _failing_row(run: Callable[..., object], arrays: Sequence[np.ndarray]) -> Optional[int]:
    """The first of a group on which `run` fails, by bisection. None if no row does by itself."""

    def fails(rows: np.ndarray) -> bool:
        try:
            run([each[np.resize(rows, len(each))] if each.ndim else each for each in arrays])
        except tf.errors.OpError:
            return True
        return False

    rows = np.arange(min(len(each) for each in arrays if each.ndim))
    while len(rows) > 1:
        first, second = np.array_split(rows, 2)
        rows = first if fails(first) else second
    return int(rows[0]) if fails(rows) else None


def _name_of(value: np.ndarray) -> str:
    """A whole number, or a text such as a file's name or a line."""
    if value.ndim or value.dtype.kind not in "iuOS":
        return ""
    item = value.item()
    text = item.decode(errors="replace") if isinstance(item, bytes) else item
    return (
        repr(text)[:_LONGEST_NAME] if "\ufffd" not in str(text) and str(text).isprintable() else ""
    )


def _cause_of(error: tf.errors.OpError) -> str:
    """Its first line, and the user's own line if Python code has raised it."""
    frames = re.findall(r'File "(.+)", line (\d+)', error.message)
    mine = [f" ({file}:{line})" for file, line in frames if is_users_file(file)]
    first = re.sub(r"{{function_node [^}]*}} ?", "", error.message).strip().splitlines()
    return "".join([*first[:1], *mine[-1:]])
