"""Finds out which ranks may read a data set, and streams its batches."""

import contextlib
import inspect
import itertools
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
    Set,
    Tuple,
    Union,
)

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2

from gradwire import cc_ops, compat
from gradwire.collectives.host import allgather_value
from gradwire.errors import DataError, UsageError
from gradwire.graphs import upstream
from gradwire.pipelines.datasets.definition import DRAWS, Definition, digest, kind_of
from gradwire.pipelines.datasets.random_state import GLOBAL, Generators
from gradwire.pipelines.datasets.running import Bookmark, Program, Running, restored
from gradwire.pipelines.datasets.stages import Planner, Stage
from gradwire.pipelines.layout import Split
from gradwire.pipelines.transport.feed import group_of
from gradwire.pipelines.transport.stream import (
    Batch,
    Block,
    Input,
    Route,
    Stopped,
    Stream,
    Work,
    made_here,
)
from gradwire.runtime import threads_per_rank

AnyDataset = tensorflow.compat.v2.data.Dataset
"""The base of both versions' classes."""

FOR_EVER = -1
"""A number of epochs."""

PLACE = {"rank", "size"}
"""Code that asks Horovod for both may take a shard."""


class Hints(NamedTuple):
    """What the data set's graph does not show."""

    is_sharded: bool = False
    asked: Collection[str] = ()
    """What the code that built it has asked for, of `PLACE`."""
    module: Mapping[str, Any] = {}
    """That code's globals, which may hold the rank's number."""
    is_apart: bool = False
    """The ranks must not wait for each other, so without preprocessors each reads everything."""
    generators: Optional[Generators] = None
    """What its Python code starts from. By default, a branch of the global ones."""
    cycle: Optional[int] = None
    """See `Route`."""


def dtypes_of(element_spec: Any) -> List[tf.DType]:
    """Of the arrays in which an element travels."""
    return [spec.dtype for spec in tf.nest.flatten(element_spec, expand_composites=True)]


def element_of(element_spec: Any, arrays: List[tf.Tensor]) -> Any:
    tensors = restored(arrays, tf.nest.flatten(element_spec, expand_composites=True))
    return tf.nest.pack_sequence_as(element_spec, tensors, expand_composites=True)


class DatasetInput(Input):
    """A data set of batches. All ranks of the split make it together, once they have their roles.

    A position is a number of batches, taken by all ranks together.

    Attributes:
        checksum: of the first element, if Python code gives that, and it is the same for all ranks.
        unrepeatable: the places at which timing decides the order or the random numbers.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        split: Split,
        seed: int,
        hints: Hints,
        threads: Optional[int] = None,
    ) -> None:
        cc_ops.load()
        self.threads, self.terms, self._seed = threads or threads_per_rank(), {"seed": seed}, seed
        self._python_state, self._model = hints.generators or GLOBAL.branch(), None
        self._definition, self._group = Definition(dataset, seed), group_of(split)
        self._primed: Optional[Running] = None
        self._chunks: Dict[int, _Passes] = {}
        if self._definition.followed and split.compute_ranks < split.ranks:
            raise UsageError(
                f"The data set reads the variable {self._definition.followed[0].op.name}, which a "
                "dedicated preprocessor does not have. Use --pipeline local."
            )
        has_own_data = self._definition.align(self._group)
        is_shared = split.shards > 1 and not (has_own_data or hints.is_sharded or hints.is_apart)
        self._plan(not has_own_data, is_shared or bool(split.preprocessors))
        self._route = self._find_route(split, hints, has_own_data)
        self.has_own_data, self.is_chunked = has_own_data, self._second is not None
        is_markable = not (self.is_chunked or self._first.reads_in_python or self._reads_csv)
        self.bookmarks: Optional[List[Bookmark]] = [] if is_markable else None
        self.dtypes = dtypes_of(self._definition.element_spec)

    def route(self, split: Split) -> Route:
        if split != self._route.split:
            raise UsageError("Make a Pipeline of a Dataset after any that has preprocessors.")
        return self._route

    def fingerprint(self) -> int:
        """Changes with the files' names, the seeds and every other constant."""
        return self._definition.fingerprint()

    def follow(self, session: tf.Session) -> None:
        self._model = session

    def stream(self, position: int, route: Route, rank: int, stopped: Stopped) -> Stream:
        first, self._primed = self._primed or self._open(self._first), None
        first.model, first.bookmarks = self._model, self.bookmarks
        return _DatasetStream(self, first, position, route, rank)

    def shaped(self, arrays: List[tf.Tensor]) -> Any:
        return element_of(self._definition.element_spec, arrays)

    def _plan(self, may_gather: bool, is_shared: bool, is_whole: bool = False) -> None:
        definition, self._second = self._definition, None
        with tf.Graph().as_default():
            planner = Planner(definition, may_gather)
            ops = sorted(upstream([planner.root]), key=compat.build_order)
            timed = filter(planner.is_left_to_timing, ops)
            self.unrepeatable = [definition.place_of(op.name) for op in timed]
            types = planner.types_in(ops)
            self._asks_in_graph = "HorovodRank" in types
            self._has_python = any("PyFunc" in name for name in types)
            self._reads_csv = "CSV" in map(kind_of, types)  # TensorFlow restores that wrongly.
            first = None if is_whole else planner.first_stage()
            # Two stages cost time. But random numbers must not depend on who shares the work.
            has_draws = any(map(DRAWS.fullmatch, planner.types_in(first.ops if first else ())))
            if first and (is_shared or has_draws or self._has_python):
                self._first = Program(first, planner, definition, self.threads)
                self._second = self._program_after(first, planner)
            else:
                stage = planner.whole(planner.root) if is_whole else planner.stage_of(planner.root)
                self._first = Program(stage, planner, definition, self.threads)
            stage = self._first.stage
            self._is_plain = planner.is_plain(upstream(stage.bases))
            captured = upstream(each.op for op in stage.ops for each in op.inputs[1:])
            differs = any(op.name in definition.differing for op in captured)
            self._is_pinned = stage.maps is None or differs or definition.do_functions_differ

    def _program_after(self, first: Stage, planner: Planner) -> Program:
        streams, specs = self._chunks, self._first.specs[1:]
        self._stream_id = tf.placeholder(tf.int64, [])
        forms = tuple(spec.dtype for spec in specs), tuple(spec.shape for spec in specs)
        chunks = tf.data.Dataset.from_generator(
            lambda id_: streams[id_].next_pass(), *forms, [self._stream_id]
        )
        program = Program(
            planner.second_stage(first, chunks), planner, self._definition, self.threads
        )
        program.reads_in_python = False
        return program

    def _open(self, program: Program, feeds: Optional[Dict[tf.Tensor, int]] = None) -> Running:
        return Running(program, self._python_state.copy(), self._model, feeds)

    def _find_route(self, split: Split, hints: Hints, has_own_data: bool) -> Route:
        """Only its questions, or a constant of its module, show that Python code takes a shard."""
        group, first = self._group, self._first
        reader = split.first_preprocessor if split.preprocessors else 0
        asked, checksum = set(hints.asked), None
        if group.rank == reader:
            with compat.noting_calls(asked, {} if reader < split.compute_ranks else {"rank": 0}):
                if first.reads_in_python:
                    checksum = self._peek(lambda running: running.read(0))
                if first.maps_in_python and group.size > 1:
                    self._peek(self._first_block)
        names = _names_of(group.rank, hints.module) if group.size > 1 else set()
        mine = checksum, self._asks_in_graph or asked >= PLACE, names, len(first.stage.ops)
        checksums, have_asked, all_names, cuts = zip(*allgather_value(group, mine))
        has_own_data = has_own_data or len(set(cuts)) > 1
        knows_rank = any(have_asked) or bool(set.intersection(*all_names))
        may_differ = has_own_data or (knows_rank and (self._has_python or not self._is_plain))
        is_sharded = hints.is_sharded or (may_differ and self._do_batches_differ(split))
        if is_sharded and split.is_ensemble and group.size > 1 and split.compute_ranks > 1:
            raise UsageError(
                "The data set differs from rank to rank, and the members of an ensemble get the "
                "same batches. Leave the sharding out."
            )
        if has_own_data and not is_sharded:  # Only rank 0's counts, from end to end.
            self._primed = None
            self._plan(False, False, is_whole=True)
        self.checksum = None if is_sharded and split.shards > 1 else checksums[reader]
        is_in_one_place = is_sharded or has_own_data or not self._is_plain
        is_own_code = is_sharded and self._first.maps_in_python
        return Route(
            split,
            reader=(0 if may_differ else reader) if is_in_one_place else None,
            is_sharded=is_sharded,
            is_pinned=is_in_one_place and (self._is_pinned or is_own_code),
            is_for_all=self._second is not None,
            is_apart=hints.is_apart,
            cycle=hints.cycle,
        )

    def _first_block(self, first: Running) -> Optional[Block]:
        stream = _DatasetStream(self, first, 0, Route(Split(1)), 0)
        raw = stream.read(0)
        return raw and stream.make(0, raw)

    def _do_batches_differ(self, split: Split) -> bool:
        """Between the compute ranks. A lone one's count as its own."""
        if split.compute_ranks == 1 or self._group.size == 1:
            return True

        def first_batch(first: Running) -> Optional[Batch]:
            stream = _DatasetStream(self, first, 0, Route(Split(1)), 0)
            with contextlib.closing(made_here(stream, itertools.count(), 1)) as blocks:
                return next(stream.batches(blocks), None)

        mine = self._peek(first_batch) if self._group.rank < split.compute_ranks else None
        return len(set(allgather_value(self._group, mine)[: split.compute_ranks])) > 1

    def _peek(self, read: Callable[[Running], Union[None, Block, Batch]]) -> Optional[int]:
        """A digest. The first stream gets the same elements: a generator may not start over."""
        with contextlib.suppress(DataError):  # That stream meets it again.
            first = self._primed = self._primed or self._open(self._first)
            with first.peeking():
                found = read(first)
            return found and digest(found.arrays)
        return None


class _Passes:
    """The first stage's chunks, as the second one's head reads them."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self._ahead: List[Block] = []
        self.error: Optional[Exception] = None
        """It ends the pass, since TensorFlow would log it and keep only its text."""

    def next_pass(self) -> Iterator[Tuple[np.ndarray, ...]]:
        ahead, self._ahead = self._ahead, []
        try:
            for count, block in enumerate(itertools.chain(ahead, self._blocks)):
                if block.arrays[0] < count:
                    self._ahead = [block]
                    return
                yield tuple(block.arrays[1:])
                if block.note:
                    raise block.note
        except Exception as error:
            self.error = error


class _Numbered(Work):
    """A stage whose block 0 is made of its head's element `start`. Each lane has a head."""

    def __init__(self, running: Running, start: int, lanes: int, key: Tuple[int, ...]) -> None:
        self._running, self._start, self._lanes, self._key = running, start, lanes, key
        self.is_made_by_reading = not running.has_maps

    def read(self, number: int) -> Optional[Block]:
        return self._running.read(self._start + number // self._lanes)

    def make(self, number: int, raw: Block) -> Block:
        index, lane = divmod(number, self._lanes)
        return self._running.make(raw, *self._key, self._start + index, lane)


class _AfterPasses(_Numbered):
    passes: _Passes

    def read(self, number: int) -> Optional[Block]:
        raw = super().read(number)
        if self.passes.error is not None:  # What was read may be what a false end has left over.
            raise self.passes.error
        return raw


class _DatasetStream(_Numbered, Stream):
    def __init__(
        self, input: DatasetInput, first: Running, position: int, route: Route, rank: int
    ) -> None:
        self._input, self._position, self._route, self._rank = input, position, route, rank
        has_chunks = input._second is not None
        start = 0 if has_chunks else position // route.lanes
        super().__init__(first, start, route.lanes, (input._seed, int(has_chunks)))

    def batches(self, blocks: Iterator[Block]) -> Iterator[Batch]:
        shards, second = self._route.split.shards, self._input._second
        for steps, block in enumerate(self._through(second, blocks) if second else blocks, 1):
            yield Batch(block.arrays, self._position + steps * shards)

    def _through(self, second: Program, chunks: Iterator[Block]) -> Iterator[Block]:
        input, route = self._input, self._route._replace(is_for_all=False)
        passes = input._chunks[id(self)] = _Passes(chunks)
        try:
            running = input._open(second, {input._stream_id: id(self)})
            start = self._position // route.lanes
            work = _AfterPasses(running, start, route.lanes, (input._seed, 0))
            work.passes = passes
            yield from made_here(work, route.numbers_for(self._rank), input.threads)
        finally:
            del input._chunks[id(self)]


def _names_of(number: int, module: Mapping[str, Any]) -> Set[str]:
    """Among a module's constants, and the fields of its dicts and objects."""
    values = dict(module)
    for name, holder in module.items():
        if not inspect.ismodule(holder):
            fields = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            values.update({f"{name}.{key}": fields[key] for key in fields if isinstance(key, str)})
    return {name for name, value in values.items() if type(value) is int and value == number}
