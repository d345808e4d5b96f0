"""The exchange of updates: what it builds after the optimizer's step. updates.py has the rule."""

import copy
from typing import List, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import Group, collective_name
from gradwire.compression.communicators import Communicator, uncompressed
from gradwire.compression.compressor import Compressor, Context
from gradwire.compression.engine import state
from gradwire.compression.engine.codecs import Feedback
from gradwire.compression.engine.delay import Arrival, Delayed
from gradwire.compression.engine.plan import fusable
from gradwire.compression.engine.traffic import ExchangeResult, Traffic, bytes_of, no_traffic
from gradwire.compression.engine.transaction import (
    ExchangeOptions,
    Item,
    Transaction,
    key_of,
    slot_of,
)
from gradwire.compression.memory import Memory, NoneMemory
from gradwire.graphs import HOST
from gradwire.optimizers.rules import rule
from gradwire.optimizers.rules.drift import DriftCorrection
from gradwire.optimizers.rules.rule import Update
from gradwire.rank_state import STEPS
from gradwire.sparse import all_finite


class UpdateExchange:
    """What `Updates` builds in one graph. `length` is the delay in exchanges."""

    def __init__(
        self, update: Update, group: Group, grace: Optional[Communicator], length: int, kappa: float
    ) -> None:
        self._update, self._group, self._grace = update, group, copy.copy(grace)
        self._anchors = _Anchors(grace)
        if self._grace is not None:
            self._grace.memory = self._anchors
        self._items = rule.items_of(update, update.variables, "change")
        self.key = min(item.key for item in self._items)
        self._are_set = slot_of(self, self.key, "has anchors")
        self.steps = slot_of(self, self.key, STEPS)
        self._others_loss = slot_of(self, self.key, "others' loss")
        """The sum of their latest known losses, and how many those are."""
        self.drift = DriftCorrection(update, self._items, kappa)
        self._delayed = Delayed(self.key, length) if length else None

    def ensure_anchors(self) -> tf.Tensor:
        """The first step takes the weights for anchors. Returns whether all ranks' are the same."""

        def start(passed: List[tf.Tensor]) -> ExchangeResult:
            wide = _as_float32(rule.read_in_branch(self._update.variables, passed[0]))
            with tf.device(HOST):
                checksum = cc_ops.load().gradwire_start_anchors(wide, passed[0], self._slots())
            sums = self._group.allgather(checksum, collective_name(self._are_set))
            are_same = tf.reduce_all(tf.equal(sums, sums[0]))
            with tf.control_dependencies([state.assign(self._are_set, are_same)]):
                return ExchangeResult([], tf.identity(are_same), no_traffic())

        is_first = state.read(self._are_set, 0.0) < 1
        return rule.once_voted_on(self._update, is_first, [is_first], start).finite

    def of_whole(self, weights: List[tf.Tensor]) -> ExchangeResult:
        """For ranks that have started from different weights."""
        items = rule.items_of(self._update, _as_float32(weights), "weights")
        means = uncompressed().reduce_items(items, ExchangeOptions(self._group))
        moved = self._adopt(means, means.results, tf.zeros([len(items)]))
        return rule.done([state.assign(self._are_set, moved.finite)], moved)

    def of_change(
        self, weights: List[tf.Tensor], ratios: tf.Tensor, step: tf.Tensor
    ) -> ExchangeResult:
        """`step` is what the compressor's schedules follow."""
        wide, delayed, ranks = _as_float32(weights), self._delayed, self._group.size
        # Two or three digits of each r are plenty, and a payload may be only a few thousand bytes.
        own = tf.bitcast(tf.cast(ratios, tf.bfloat16), tf.uint8)
        loss = tf.cast(0.0 if self._update.loss is None else self._update.loss, tf.float32)
        news = tf.concat([tf.bitcast(loss, tf.uint8), tf.reshape(own, [-1])], 0)
        name = collective_name(self.key, "news")
        heard = (
            delayed.gather(self._group, news, name)
            if delayed
            else self._group.allgather(news, name)
        )
        rows = tf.reshape(heard, [ranks, -1])
        pairs = tf.reshape(rows[:, 4:], [ranks, tf.size(ratios), 2])
        gains = self.drift.gains(
            tf.reduce_mean(tf.cast(tf.bitcast(pairs, tf.bfloat16), tf.float32), 0)
        )
        if delayed:
            places = {item.key: place for place, item in enumerate(self._items)}
            scale, share = self._anchors.shares
            delayed.arrival = Arrival(places, gains, self.drift.slots, scale, share > 0)
        options = ExchangeOptions(self._group, step=step, riders=(heard,), transport=delayed)
        items = [item._replace(tensor=new) for item, new in zip(self._items, wide)]
        exchanged = (self._grace or uncompressed()).reduce_items(items, options)
        sent, dense, received = exchanged.traffic
        extra = bytes_of(ratios) // 2
        traffic = Traffic(sent + extra, dense, received + (ranks - 1) * extra)
        exchanged = exchanged._replace(traffic=traffic)
        moved = self._write(exchanged) if delayed else self._adopt(exchanged, wide, gains)
        with tf.control_dependencies([moved.finite]):
            ends = [self._note_losses(tf.bitcast(rows[:, :4], tf.float32))]
            return rule.done(ends + ([delayed.advance()] if delayed else []), moved)

    def mean_loss(self) -> Optional[tf.Tensor]:
        if self._update.loss is None:
            return None
        total, count = tf.unstack(state.read(self._others_loss, tf.zeros([2])))
        return (self._update.loss + total) / (1 + count)

    def _note_losses(self, losses: tf.Tensor) -> tf.Operation:
        counts = tf.is_finite(losses) & tf.not_equal(tf.range(self._group.size), self._group.rank)
        if self._delayed:
            counts &= self._delayed.has_arrived
        known = [tf.where_v2(counts, losses, 0.0), tf.cast(counts, tf.float32)]
        return state.assign(self._others_loss, tf.reduce_sum(known, 1))

    def _adopt(
        self, exchanged: ExchangeResult, sent: Sequence[tf.Tensor], gains: tf.Tensor
    ) -> ExchangeResult:
        weights, finite, _ = exchanged
        if self._grace is not None:
            slots, shares = (self._slots(), self.drift.slots), self._anchors.shares
            with tf.device(HOST):
                move = cc_ops.load().gradwire_move_anchors
                weights, _ = move(weights, sent, finite, gains, *slots, *shares)
        return self._write(exchanged._replace(results=weights))

    def _write(self, moved: ExchangeResult) -> ExchangeResult:
        """After an Inf or NaN in any rank's weights, all ranks' are NaN."""
        written = [
            variable.assign(tf.cast(value, variable.dtype.base_dtype), read_value=False)
            for variable, value in zip(self._update.variables, moved.results)
        ]
        return rule.done(written, moved)

    def _slots(self) -> List[str]:
        items: Sequence[Item] = self._items if self._grace else ()
        return [slot_of(self._anchors, item.key, "anchor") for item in items]


class _Anchors(Memory):
    """Stands in for the memory: it takes a from w, and holds what is unsent until w is written."""

    def __init__(self, grace: Optional[Communicator]) -> None:
        feedback = grace and grace.memory.fused_feedback()
        self._gamma = feedback.gamma if feedback else 1.0
        self._scale = self._gamma * (grace.weight_in(Group()) if grace else 1.0)
        # An unbiased compressor's error is noise, which would grow if it were sent again.
        keeps_unsent = grace is not None and not isinstance(grace.memory, NoneMemory)
        self.shares = self._scale, keeps_unsent / self._scale
        """`scale` and `share`, as in cc_ops/ops/anchor_ops.cc."""

    @fusable
    def compensate(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        anchor = state.read(slot_of(self, key_of(name), "anchor"), tensor)
        return self._gamma * tensor - self._scale * anchor

    @fusable
    def update(
        self,
        tensor: tf.Tensor,
        name: str,
        compressor: Compressor,
        tensor_compressed: Sequence[tf.Tensor],
        ctx: Context,
    ) -> List[tf.Operation]:
        unsent = tensor - compressor.decompress(tensor_compressed, ctx)
        transaction = Transaction.current()
        assert transaction is not None
        transaction.local_flags.append(all_finite([unsent]))
        return [state.stage(slot_of(self, key_of(name), "anchor"), unsent)]

    def fused_feedback(self) -> Feedback:
        return Feedback(self, beta=-self._scale, gamma=self._gamma, subtracts_anchor=True)


def _as_float32(tensors: Sequence[tf.Tensor]) -> List[tf.Tensor]:
    return [tf.cast(tensor, tf.float32) for tensor in tensors]
