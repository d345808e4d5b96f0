"""Compresses the gradients that a script passes to Horovod's allreduce, as `launch` asks.

A script reduces them one by one, and compressing pays far more in buckets. So each call gets a
stand-in, and those of one training step are exchanged together before a session first needs them.
"""

import contextlib
import threading
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.compression.communicators import Communicator
from gradwire.compression.engine.exchange import make_item
from gradwire.compression.engine.transaction import ExchangeOptions
from gradwire.errors import UsageError
from gradwire.graphs import followers, is_write, op_of, predecessors, upstream
from gradwire.optimizers import scalers
from gradwire.optimizers.backprops import (
    BackpropLog,
    Derivative,
    before_fp16,
    connect,
    horovods_options,
    rows_and_indices,
)
from gradwire.sparse import Gradient, is_sparse, values_of


class _Call(NamedTuple):
    gradient: Gradient
    stand_in: Gradient
    origin: Derivative
    options: ExchangeOptions


class CompressedAllreduces:
    """A `grace` of None refuses them, for a rule that needs to see the optimizer."""

    def __init__(self, log: BackpropLog, grace: Optional[Communicator]) -> None:
        self._log, self._grace = log, grace
        self._calls: List[_Call] = []
        self._halves: Dict[str, _Call] = {}
        """An embedding's rows or indices, by its name, until the other part is gathered."""
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        with self._log.watching(), compat.patched_collectives(self._allreduce, self._allgather):
            yield

    def exchange(self, graph: tf.Graph) -> None:
        """Builds the exchanges for the calls so far."""
        if not self._calls and not self._halves:
            return
        with self._lock:
            if self._halves:
                raise UsageError(
                    f"The script gathers only a part of the gradient of {min(self._halves)}, so "
                    "it cannot be compressed. Pass the IndexedSlices to hvd.allreduce."
                )
            calls = [each for each in self._calls if each.stand_in.graph is graph]
            self._calls = [each for each in self._calls if each.stand_in.graph is not graph]
            for together in _by_step(calls, graph):
                self._exchange(together)

    def _exchange(self, calls: Sequence[_Call]) -> None:
        assert self._grace is not None
        with compat.beside(values_of(calls[0].stand_in).op), tf.name_scope(None):
            items = [
                make_item(object(), call.gradient, call.origin.source.name, _table_of(call))
                for call in calls
            ]
            results = self._grace.exchange_items(items, calls[0].options).results
        for call, result in zip(calls, results):
            connect(call.stand_in, result)

    def _allreduce(self, tensors: List[Any], **attributes: Any) -> Optional[List[tf.Tensor]]:
        origins = list(map(self._log.origins, tensors))
        options = horovods_options(attributes) if any(origins) else None
        if options is None:
            return None
        results: List[tf.Tensor] = []
        for tensor, found in zip(tensors, origins):
            if not found:  # A statistic that travels in one group with gradients.
                name = f"{attributes['name']}_{len(results)}"
                results.append(compat.allreduce_op(tensor, **{**attributes, "name": name}))
                continue
            self._calls.append(self._call(before_fp16(tensor), found[0], options))
            results.append(self._calls[-1].stand_in)
        return results

    def _allgather(self, tensor: Any, **attributes: Any) -> Optional[tf.Tensor]:
        """Horovod sums `IndexedSlices` by gathering the rows, and then the indices."""
        origins = self._log.origins(tensor)
        is_rows = origins and all(is_sparse(each.gradient) for each in origins)
        options = horovods_options(attributes) if is_rows else None
        if options is None:
            return None
        call, name = self._call(tensor, origins[0], options, True), origins[0].source.name
        other = self._halves.pop(name, None)
        if other is None:
            self._halves[name] = call
            return call.stand_in
        rows, indices = (call, other) if tensor.dtype.is_floating else (other, call)
        shape = origins[0].gradient.dense_shape
        gradient = tf.IndexedSlices(rows.gradient, indices.gradient, shape)
        stand_in = tf.IndexedSlices(rows.stand_in, indices.stand_in, shape)
        self._calls.append(call._replace(gradient=gradient, stand_in=stand_in))
        return call.stand_in

    def _call(
        self, tensor: tf.Tensor, origin: Derivative, options: ExchangeOptions, grows: bool = False
    ) -> _Call:
        if self._grace is None:
            raise UsageError(
                f"--sync updates needs DistributedOptimizer, and the script passes the gradient of "
                f"{origin.source.name} to an allreduce. Leave --sync out."
            )
        scalers.warn_if_gradient_is_scaled(tensor)
        shape = tf.TensorShape([None]).concatenate(tensor.shape[1:]) if grows else tensor.shape
        with tf.name_scope("gradwire_allreduce"):
            # Run without its exchange, this fails, where the gradient itself would seem to work.
            stand_in = tf.identity(tf.placeholder(tensor.dtype.base_dtype, shape, "unexchanged"))
            # The exchange is built elsewhere, and must wait for what the allreduce would have.
            return _Call(tf.identity(tensor), stand_in, origin, options)


def _table_of(call: _Call) -> Optional[tf.TensorShape]:
    return call.origin.source.shape if is_sparse(call.gradient) else None


def _by_step(calls: Sequence[_Call], graph: tf.Graph) -> List[List[_Call]]:
    """Calls may share an exchange if every run needs all or none, and none waits for another."""
    ops = graph.get_operations() if calls else []
    stand_ins = {part.op for call in calls for part in rows_and_indices(call.stand_in)}
    later = followers(stand_ins, ops)
    updated = followers(filter(is_write, later), later)
    ends = updated.difference(*map(predecessors, updated))
    ends.update(map(op_of, graph.get_collection(tf.GraphKeys.TRAIN_OP)))
    steps: Dict[tf.Operation, Set[tf.Operation]] = {op: set() for op in stand_ins}
    for end in ends:
        for op in stand_ins & upstream([end], stop_at=lambda op: op not in later):
            steps[op].add(end)
    groups: Dict[object, List[_Call]] = {}
    for call in calls:
        op, (_, *how) = values_of(call.stand_in).op, call.options
        is_alone = any(part.op in later for part in rows_and_indices(call.gradient))
        # Without an update in the graph, the script fetches the gradients of one loss together.
        step = frozenset(steps[op]) or call.origin.backprop
        key = op if is_alone else (step, compat.control_flow_of(op), tuple(how))
        groups.setdefault(key, []).append(call)
    return list(groups.values())
