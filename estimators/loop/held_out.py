"""Runs a model function over held-out batches, with the same result at any rank count."""

import contextlib
import itertools
import json
import re
import time
import warnings
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.errors import DataError, GradwireWarning, UsageError
from gradwire.estimators.loop import datasets
from gradwire.estimators.task import Metrics, Task
from gradwire.gathering import allgather_object
from gradwire.graphs import load_all, session_config, upstream
from gradwire.models.randomness import is_draw
from gradwire.pipelines.source import ExampleSource

Feeds = Dict[tf.Tensor, np.ndarray]
Restore = Callable[[tf.train.Scaffold], ContextManager[tf.Session]]
Load = Callable[[Callable[[int], Any], Sequence[int]], List[Any]]
"""Calls a function for each index, and may leave out those that cannot be read."""

# Batch k is summed into lane k mod this, and the ranks share out whole lanes.
_LANES = 60
_LARGEST_METRIC = 1024
# TensorFlow cannot tell that a generator is endless, so a pass of this length gets a warning.
SUSPECT_SECONDS = 120.0
_INCREMENTS = ("AssignAdd", "AssignAddVariableOp")
_OTHER_EFFECTS = re.compile(
    "Assign.*|(Resource)?Scatter(Nd)?[A-MO-Z].*|.*PyFunc|LookupTableInsert.*|Stateful.*|If|While"
)


class Batches:
    """In the default graph: those of `input_fn`, or the examples of a source in their order."""

    def __init__(self, task: Task, mode: str, source: Optional[ExampleSource], load: Load) -> None:
        self._source, self._load, self._size = source, load, task.params["batch_size"]
        datasets.seed_everything(task.params["seed"])
        if source is None:
            dataset = datasets.dataset_of(task, mode)
            self._mode, self._is_endless = mode, datasets.is_endless(dataset)
            self._iterator = tf.data.make_initializable_iterator(dataset.prefetch(2))
            element = self._iterator.get_next()
            self._next = tf.nest.flatten(element, expand_composites=True)
            # Not the iterator's own tensors: a control dependency on one would use up a batch.
            self._fed = [tf.placeholder(each.dtype, each.shape) for each in self._next]
            element = tf.nest.pack_sequence_as(element, self._fed, expand_composites=True)
            self.features, self.labels = datasets.split_element(element)
        else:
            self._arrays, finished = datasets.placeholders_for(source)
            self.features, self.labels = task.model_inputs(finished)

    def require_an_end(self, session: tf.Session) -> None:
        if self._source is None and session.run(self._is_endless):
            raise UsageError(
                f"input_fn repeats for ever in {self._mode} mode. Call .repeat() only if "
                "mode == tf.estimator.ModeKeys.TRAIN."
            )

    def feeds(
        self, session: tf.Session, is_mine: Callable[[int], bool]
    ) -> Iterator[Tuple[int, Feeds]]:
        """This rank's batches, with their numbers."""
        if self._source is not None:
            yield from self._from_source(self._source, is_mine)
            return
        self.require_an_end(session)
        session.run(self._iterator.initializer)
        suspect_at = time.monotonic() + SUSPECT_SECONDS
        with contextlib.suppress(tf.errors.OutOfRangeError):
            for number in itertools.count():
                values = session.run(self._next)
                if time.monotonic() >= suspect_at and is_mine(0):
                    suspect_at = float("inf")
                    warnings.warn(
                        f"input_fn has given {number + 1:,} batch(es) in {self._mode} mode, and is "
                        "read until it ends. If it never does, end it with .take().",
                        GradwireWarning,
                        stacklevel=2,
                    )
                if is_mine(number):
                    yield number, dict(zip(self._fed, values))

    def _from_source(
        self, source: ExampleSource, is_mine: Callable[[int], bool]
    ) -> Iterator[Tuple[int, Feeds]]:
        indices = range(len(source))
        for number, start in enumerate(indices[:: self._size]):
            chosen = indices[start : start + self._size] if is_mine(number) else ()
            rows = self._load(lambda index: source.load(index, 0), chosen)
            if rows:
                arrays = self._arrays.items()
                yield number, {fed: np.stack([row[name] for row in rows]) for name, fed in arrays}


def rehearse(task: Task) -> None:
    """Builds the evaluation on `input_fn`, so that a mistake in it shows before any training."""
    with tf.Graph().as_default():
        batches = Batches(task, datasets.Modes.EVAL, None, lambda load, indices: [])
        datasets.build_model(task, batches.features, batches.labels, datasets.Modes.EVAL)
        with tf.Session(config=session_config()) as session:
            batches.require_an_end(session)


def eval_metrics(task: Task, batches: Batches, restore: Restore) -> Metrics:
    """The ranks share the batches if the metrics are sums, as those of `tf.metrics` are.

    Otherwise each rank runs them all. `loss` is the mean over batches, as in Estimator.
    """
    spec = datasets.build_model(task, batches.features, batches.labels, datasets.Modes.EVAL)
    pairs = dict(spec.eval_metric_ops)
    if "loss" not in pairs:
        pairs["loss"] = tf.metrics.mean(spec.loss)
    update = tf.group([pair[1] for pair in pairs.values()])
    totals = _running_totals(update)
    reset = tf.variables_initializer(totals or [])
    group = Group.of_compute_ranks()
    ranks, rank = (group.size, group.rank) if totals else (1, 0)
    with restore(spec.scaffold) as session:
        zeros = [np.array(value, np.float64) for value in session.run(totals or [])]
        lanes: Dict[int, List[np.ndarray]] = {}
        for number, feeds in batches.feeds(session, lambda at: at % _LANES % ranks == rank):
            session.run(update, feeds)
            sums = lanes.setdefault(number % _LANES, [np.zeros_like(zero) for zero in zeros])
            for total, value, zero in zip(sums, session.run(totals or []), zeros):
                total += value - zero
            session.run(reset)
        if totals:
            lanes = {lane: sums for part in allgather_object(lanes) for lane, sums in part.items()}
            by_variable = zip(totals, zeros, zip(*(lanes[lane] for lane in sorted(lanes))))
            load_all(session, [(each, sum(parts, zero)) for each, zero, parts in by_variable])
        if not lanes:
            raise DataError("There are no held-out examples: the input gave no batch to evaluate.")
        return _as_numbers(session.run({name: pair[0] for name, pair in pairs.items()}))


def _running_totals(update: tf.Operation) -> Optional[List[tf.Variable]]:
    """The variables that `update` adds to, if it has no other effect and draws no numbers."""
    local = {variable.op: variable for variable in tf.local_variables()}
    totals = {}
    for op in upstream([update]):
        if op.type in _INCREMENTS:
            target = op.inputs[0].op
            if target not in local or upstream([op.inputs[1].op]) & set(local):
                return None
            totals[target.name] = local[target]
        elif _OTHER_EFFECTS.fullmatch(op.type) or is_draw(op):
            return None
    return [totals[name] for name in sorted(totals)]


def _as_numbers(values: Dict[str, Any]) -> Metrics:
    """A small array gives a metric for each element. Summaries and large arrays give none."""
    metrics = {}
    for name, value in values.items():
        array = np.asarray(value)
        if array.dtype.kind in "biuf" and array.size <= _LARGEST_METRIC:
            for index, number in np.ndenumerate(array):
                key = name + (str(list(index)) if index else "")
                metrics[key] = float(number) if np.isfinite(number) else None
    return metrics


def prediction_rows(
    task: Task, batches: Batches, restore: Restore
) -> Tuple[List[str], List[List[Any]]]:
    """The names of the predictions, and their values for each example, in the input's order."""
    spec = datasets.build_model(task, batches.features, None, datasets.Modes.PREDICT)
    outputs, group = named_predictions(spec), Group.of_compute_ranks()
    mine = {}
    with restore(spec.scaffold) as session:
        for number, feeds in batches.feeds(session, lambda at: at % group.size == group.rank):
            columns = [np.asarray(each) for each in session.run(list(outputs.values()), feeds)]
            if len({each.shape[:1] for each in columns}) > 1 or not columns[0].ndim:
                shapes = ", ".join(f"{name} {each.shape}" for name, each in zip(outputs, columns))
                raise UsageError(f"Each prediction needs one row for each example; got {shapes}.")
            mine[number] = [list(map(_cell, row)) for row in zip(*columns)]
    found = {number: rows for part in allgather_object(mine) for number, rows in part.items()}
    return list(outputs), [row for number in sorted(found) for row in found[number]]


def named_predictions(spec: tf.estimator.EstimatorSpec) -> Dict[str, tf.Tensor]:
    return spec.predictions if isinstance(spec.predictions, dict) else {"output": spec.predictions}


def _cell(value: Any) -> Any:
    def text(encoded: bytes) -> str:
        return encoded.decode(errors="backslashreplace")

    if isinstance(value, bytes):
        return text(value)
    if value.ndim:
        return json.dumps(value.tolist(), default=text, ensure_ascii=False)
    return value.item()
