"""Pair averaging (AD-PSGD): each rank averages with one peer, which neither waits nor changes."""

from typing import Any, Callable, List, Optional, Sequence, Union

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.collectives.group import Group
from gradwire.collectives.host import MAX_BYTES
from gradwire.collectives.peers import Peers, choose_peer
from gradwire.compression.engine.traffic import ExchangeResult, Traffic
from gradwire.errors import UsageError
from gradwire.graphs import HOST
from gradwire.optimizers.rules import rule
from gradwire.optimizers.rules.models import average_models
from gradwire.optimizers.rules.rule import Counter, Rule, Step, Update
from gradwire.optimizers.rules.synchronous import apply_after_averaging
from gradwire.rank_state import rank_state
from gradwire.sparse import all_finite

_NOBODY = -1


class PairAveraging(Rule):
    """w <- Opt((w + the model last published by a random peer) / 2, g), and w is published.

    With an `interval`, steps 0, `interval`, ... take the mean of all ranks in place of a pair's.
    """

    def __init__(self, seed: int = 0, name: str = "", interval: Optional[int] = None) -> None:
        self._seed, self._name = arguments.whole("seed", seed, -(2**63)), name
        self._interval = None if interval is None else arguments.count("interval", interval)
        self.is_asynchronous = interval is None

    def step(self, update: Update) -> Step:
        rank_state().may_differ = True
        rank_state().is_asynchronous |= self.is_asynchronous
        update, counter = rule.with_settled_gradients(update), Counter()
        is_pair, averaged = tf.constant(True), rule.done([])
        if self._interval is not None:
            is_pair = ~counter.is_multiple_of(self._interval)
            averaged = average_models(update, ~is_pair, 1.0)
        finite, parts = update.finite & averaged.finite, [averaged.traffic]
        if Group().size == 1:
            applied = apply_after_averaging(update, update.gradients, finite)
        else:
            link = _PeerOps(update.variables, self._name, self._seed)
            # Asked before the gradients are known, so that the answer travels meanwhile.
            paired = link.average(link.ask(counter.value, is_pair), finite)
            applied = apply_after_averaging(update, update.gradients, finite & paired)
            parts.append(link.publish(applied))
            applied = tf.group(parts[-1].sent)
        return Step(counter.advance(finite, applied), finite, rule.total_traffic(update, *parts))


class _PeerOps:
    """The ops between some variables and the other ranks' copies. A model travels as bytes."""

    def __init__(self, variables: Sequence[tf.Variable], name: str, seed: int) -> None:
        # The widest types first, which keeps every variable aligned.
        self._variables = sorted(variables, key=lambda each: (-each.dtype.size, each.name))
        self._types = [variable.dtype.base_dtype for variable in self._variables]
        sizes = [each.shape.num_elements() * each.dtype.size for each in self._variables]
        self._ends = np.cumsum(sizes)
        if self._ends[-1] > MAX_BYTES:
            raise UsageError(
                f"Pair averaging would send {self._ends[-1]:,} bytes at once; the limit is "
                f"{MAX_BYTES:,}. Use synchronous averaging."
            )
        self._group, self._seed = Group(), seed
        layout = [f"{each.name} {each.dtype.size} {each.shape}" for each in self._variables]
        self._peers = Peers(self._group, " ".join([name, *layout]))
        with tf.init_scope():
            start = self._start()
        rank_state().publishers.append(self._start)
        rank_state().after_restore.append(lambda session: session.run(start))

    def ask(self, count: tf.Tensor, is_wanted: tf.Tensor) -> tf.Tensor:
        """Returns the peer."""

        def ask(count: int, is_wanted: bool) -> np.int64:
            if not is_wanted:
                return np.int64(_NOBODY)
            peer = choose_peer(self._seed, self._group.rank, self._group.size, int(count))
            self._peers.ask(peer)
            return np.int64(peer)

        return _call(ask, [count, is_wanted], tf.int64)

    def average(self, peer: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
        """Returns true, once the weights are written."""

        def collect(peer: int, finite: bool) -> List[Union[bool, np.ndarray]]:
            model = self._peers.collect(int(peer)) if finite and peer != _NOBODY else None
            flat = np.empty(0, np.uint8) if model is None else model
            parts = zip(np.split(flat, self._ends[:-1]), self._types)
            return [model is not None, *(part.view(kind.as_numpy_dtype) for part, kind in parts)]

        def halve(parts: List[tf.Tensor]) -> ExchangeResult:
            means = [
                0.5 * variable.read_value() + 0.5 * tf.reshape(part, variable.shape)
                for variable, part in zip(self._variables, parts)
            ]
            # A peer that has diverged keeps that to itself.
            return rule.done([rule.assign_if(all_finite(parts), self._variables, means)])

        has_arrived, *parts = _call(collect, [peer, finite], [tf.bool, *self._types])
        return rule.only_if(tf.reshape(has_arrived, []), parts, halve).finite

    def publish(self, applied: tf.Operation) -> Traffic:
        def publish(*weights: np.ndarray) -> np.ndarray:
            self._peers.publish(_as_bytes(weights))
            return self._peers.count_bytes()

        counts = _call(publish, rule.read(self._variables, [applied]), tf.int64)
        sent, received = tf.unstack(counts, 2)
        return Traffic(sent, sent, received)

    def _start(self) -> tf.Operation:
        def start(*weights: np.ndarray) -> None:
            self._peers.start(_as_bytes(weights))

        return _call(start, rule.read(self._variables), [])


def _as_bytes(weights: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(weight).view(np.uint8) for weight in weights])


def _call(
    function: Callable[..., object],
    inputs: Sequence[tf.Tensor],
    types: Union[tf.DType, List[tf.DType]],
) -> Any:
    with tf.device(HOST):
        return tf.py_func(function, inputs, types, name=f"gradwire_{function.__name__}")
