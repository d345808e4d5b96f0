"""A task with the weights of a checkpoint: what evaluation, prediction and export work on."""

import contextlib
import dataclasses
import itertools
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.cc_ops.kernel_choice import Kernels, using
from gradwire.checkpoints.store import step_of
from gradwire.checkpoints.variables import saver_of
from gradwire.checkpoints.weights import model_variables, restore_weights
from gradwire.collectives.group import Group
from gradwire.errors import DataError, UsageError
from gradwire.files import MalformedFile, parsing, read_stored, write_stored
from gradwire.gathering.shards import shard, unshard
from gradwire.gathering.values import allgather_object
from gradwire.graphs import allow_bare_runs, load_all, run_bare, session_config
from gradwire.ownership import require_own
from gradwire.pipelines.source import ExampleSource
from gradwire.training import datasets, held_out, prediction_table
from gradwire.training.params import Params
from gradwire.training.serving import ServingGraph
from gradwire.training.task import Item, Metrics, Outputs, Result, Task, TaskData, TrainedModel

CALIBRATION, _CALIBRATION_VERSION = "calibration.json", 1


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """How a command uses its models."""

    open_data: Callable[[], Optional[TaskData]]
    skips_bad_records: bool = False
    is_thorough: bool = False
    on_progress: Callable[[int, int], None] = lambda done, total: None
    """Takes how many of this rank's pieces of work are done, and how many it has."""
    out: Path = Path()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    open_own_data: Optional[Callable[[], Optional[TaskData]]] = None
    """The data that the model was trained on. Training gives none, and so calibrates anew."""
    is_as_trained: bool = True
    """False under other settings, whose calibration is not the checkpoint's to keep."""
    kernels: Optional[Kernels] = None
    """They hold while the model is open. None leaves those that the process has chosen."""


@contextlib.contextmanager
def restored(
    source: Path, scaffold: Optional[tf.train.Scaffold] = None
) -> Iterator[Tuple[tf.Session, int]]:
    """A session on the default graph, and the step of the checkpoint that it has read."""
    step = tf.train.get_global_step()
    saved = model_variables()
    unsaved = [each for each in tf.global_variables() if each not in saved]
    allow_bare_runs()
    initializers = tf.variables_initializer(unsaved), tf.train.Scaffold.default_local_init_op()
    # Not as the default session, since several are open at once and end in any order.
    with contextlib.closing(tf.Session(config=session_config())) as session:
        saved_step = max(0, step_of(restore_weights(session, source, saved, saver_of(scaffold))))
        run_bare(session, initializers[0])
        load_all(session, [] if step is None else [(step, saved_step)])
        run_bare(session, initializers[1])
        if scaffold and scaffold.local_init_op is not None:
            session.run(scaffold.local_init_op)
        yield session, saved_step


class Model(TrainedModel, contextlib.AbstractContextManager):
    """`source` is a checkpoint, or a folder whose newest is meant. `voters` make an ensemble."""

    def __init__(
        self,
        task: Task,
        source: Path,
        use: ModelOptions,
        voters: Sequence["Model"] = (),
        folder: Optional[Path] = None,
    ) -> None:
        self.folder, self.out, self.options = folder or source, use.out, use.options
        self.task, self.params, self.is_thorough = task, task.params, use.is_thorough
        self.is_first = Group.of_compute_ranks().rank == 0
        self._source, self._use, self._voters = source, use, voters
        self._step: Optional[int] = None
        self._metrics: Optional[Metrics] = None
        self._serving: Optional[Tuple[ServingGraph, tf.Session]] = None
        self._sessions = contextlib.ExitStack()
        self._faults: List[str] = []
        self.skipped: List[str] = []
        """A message for each item that any rank has left out."""
        self.attempted = 0
        """How many items the ranks have tried to load."""

    def __enter__(self) -> "Model":
        self._sessions.enter_context(using(self._use.kernels))
        return self

    def __exit__(self, *error: Any) -> None:
        self._sessions.close()

    @property
    def step(self) -> int:
        if self._voters:
            return self._voters[0].step
        if self._step is None:
            with tf.Graph().as_default(), self.restore():
                pass
        return self._step or 0

    @property
    def members(self) -> Sequence["Model"]:
        return self._voters or [self]

    def __call__(self, inputs: Any, signature: Optional[str] = None) -> Outputs:
        if self._voters:
            return self.task.vote([voter(inputs, signature) for voter in self._voters])
        graph, session = self._served()
        fed, fetched = graph.signature(signature)
        given = inputs if isinstance(inputs, dict) else dict.fromkeys(list(fed)[:1], inputs)
        if set(given) != set(fed):
            raise UsageError(f"The model takes a dict with the keys {', '.join(fed)}.")
        return dict(session.run(fetched, {fed[key]: given[key] for key in given}))

    def calibrated(self, choose: Callable[[TaskData], Params]) -> Params:
        path, step, own = self.folder / CALIBRATION, str(self.step), self._use.open_own_data
        saved: Dict[str, Params] = {}
        if self.is_first:
            with contextlib.suppress(MalformedFile), parsing(path):  # It can be made anew.
                saved = dict((read_stored(path, _CALIBRATION_VERSION) or {"steps": {}})["steps"])
        saved = allgather_object(saved)[0]
        if own is None or step not in saved:
            saved[step] = choose((own and own()) or self.open_data())
            if self.is_first and self._use.is_as_trained:
                with contextlib.suppress(OSError):  # The folder may be somebody else's.
                    require_own(self.folder, [CALIBRATION])
                    write_stored(path, _CALIBRATION_VERSION, {"steps": saved})
        return saved[step]

    def open_data(self) -> TaskData:
        data = self._use.open_data()
        if data is None:
            raise UsageError(f"{type(self.task).__name__} has no method open_data.")
        return data

    @contextlib.contextmanager
    def restore(self, scaffold: Optional[tf.train.Scaffold] = None) -> Iterator[tf.Session]:
        with restored(self._source, scaffold) as (session, self._step):
            yield session

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> List[Result]:
        return self.map_batches(function, list, items, 1)

    def map_batches(
        self,
        load: Callable[[Item], Any],
        function: Callable[[List[Any]], Sequence[Result]],
        items: Sequence[Item],
        batch_size: int,
    ) -> List[Result]:
        allgather_object(None)  # No rank writes a result until all have listed the items.
        starts, mine = shard(range(0, len(items), batch_size)), []
        for done, start in enumerate(starts, 1):
            loaded = self._load(load, items[start : start + batch_size])
            mine.append((list(function(loaded)) if loaded else [], self._faults))
            self._faults = []
            self._use.on_progress(done, len(starts))
        batches = unshard(mine)
        self.attempted += len(items)
        self.skipped += [fault for _, faults in batches for fault in faults]
        return [result for results, _ in batches for result in results]

    def eval_metrics(self) -> Metrics:
        if self._voters:
            scores = [voter.eval_metrics() for voter in self._voters]
            columns = {name: [each[name] for each in scores] for name in scores[0]}
            return {name: None if None in all_ else np.mean(all_) for name, all_ in columns.items()}
        if self._metrics is None:
            with self._batches(datasets.Modes.EVAL) as batches:
                self._metrics = held_out.eval_metrics(self.task, batches, self.restore)
        return dict(self._metrics)

    def write_predictions(self, out: Path) -> int:
        by_member = []
        for member in self.members:
            # Under each member's own seed, a shuffled input would give them other rows to vote on.
            with self.members[0]._batches(datasets.Modes.PREDICT) as batches:
                columns, found = held_out.predictions(member.task, batches, member.restore)
            by_member.append(found)
        if self._voters:
            found = list(map(self.task.vote, zip(*by_member)))
            self.skipped = sorted(set(self._voters[0].skipped))
        rows = held_out.rows_of(columns, found)
        if self.is_first:
            prediction_table.require_replaceable(out, columns)
            prediction_table.write(out, columns, rows)
        return len(rows)

    def export(self, out: Path, is_versioned: bool = False) -> Path:
        """From a new graph, which has what the task's `before_export` has gathered."""
        with tf.Graph().as_default():
            graph = self.serving_graph()
            with self.restore(graph.spec.scaffold) as session:
                return graph.export(session, out, is_versioned)

    def serving_graph(self) -> ServingGraph:
        """In the default graph."""
        return ServingGraph(self.task, lambda: self._build_batches(datasets.Modes.EVAL).features)

    def _served(self) -> Tuple[ServingGraph, tf.Session]:
        if self._serving is None:
            with tf.Graph().as_default():
                graph = self.serving_graph()
                session = self._sessions.enter_context(self.restore(graph.spec.scaffold))
            self._serving = graph, session
        return self._serving

    @contextlib.contextmanager
    def _batches(self, mode: str) -> Iterator[held_out.Batches]:
        with tf.Graph().as_default():
            batches = self._build_batches(mode)
            batches.open()
            yield batches
        faults, self._faults = allgather_object(self._faults), []
        self.skipped += sorted(set(itertools.chain(*faults)))
        self.attempted += 0 if self.task.defines("input_fn") else len(self.open_data().held_out)

    def _build_batches(self, mode: str) -> held_out.Batches:
        source = None if self.task.defines("input_fn") else self.open_data().held_out
        if self.task.defines("open_data") and not isinstance(source, ExampleSource):
            raise UsageError(
                f"{type(self.task).__name__}.open_data gives no ExampleSource as held_out, so the "
                "task needs its own evaluate, predict and serving_input_receiver_fn."
            )
        return held_out.Batches(self.task, mode, source, self._load)

    def _load(self, load: Callable[[Item], Any], items: Sequence[Item]) -> List[Any]:
        loaded = []
        for item in items:
            try:
                loaded.append(load(item))
            except DataError as error:
                if not self._use.skips_bad_records:
                    raise DataError(f"{error} `--on-bad-record skip` passes over it.") from None
                self._faults.append(str(error))
        return loaded
