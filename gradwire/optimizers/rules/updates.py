"""Each rank runs the optimizer on its own gradient, and the ranks exchange the weights' change.

They share an anchor a, the sum of all that was sent. With rank i's weights w:

    w <- Opt(w, g),    s = C(w - a),    d = mean of s,    w <- w - s + d,    a <- a + d

What C leaves out stays in the rank's weights, so the exchange does not move the ranks' mean of w.
It joins Sparse Ternary Compression (Sattler et al. 2019) and CocktailSGD (Wang et al. 2023).
"""

import copy
from typing import Callable, List, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire import arguments, cc_ops
from gradwire.collectives.group import Group, collective_name
from gradwire.compression.communicators import Communicator
from gradwire.compression.compressor import Compressor, Context, codec_of
from gradwire.compression.engine import state
from gradwire.compression.engine.branches import one_of
from gradwire.compression.engine.codecs import ByteCodec, Feedback
from gradwire.compression.engine.plan import fusable, is_fusable
from gradwire.compression.engine.traffic import ExchangeResult, Traffic, no_traffic
from gradwire.compression.engine.transaction import Item, Transaction, key_of, slot_of
from gradwire.compression.memory import Memory, NoneMemory
from gradwire.compression.planning.auto import Auto
from gradwire.errors import UsageError
from gradwire.graphs import HOST, all_finite
from gradwire.optimizers.rules import rule
from gradwire.optimizers.rules.models import for_changes
from gradwire.optimizers.rules.rule import Rule, Step, Update
from gradwire.optimizers.rules.synchronous import apply_after_averaging
from gradwire.rank_state import rank_state
from gradwire.sparse import densify

watchers: List[Callable[[Traffic], tf.Tensor]] = []
"""Each is given a step's traffic as the step is built, and returns a tensor to run with it."""


class Updates(Rule):
    """The exchange ends every `every`-th step. Without compression it is the ranks' mean."""

    def __init__(
        self, every: int = 1, grace: Optional[Communicator] = None, sparse_as_dense: bool = False
    ) -> None:
        self.every, self._sparse_as_dense = arguments.count("sync_every", every), sparse_as_dense
        _check(grace)
        self._grace = for_changes(grace)

    def step(self, update: Update) -> Step:
        rank_state().may_differ = True
        if self._sparse_as_dense:
            pairs = zip(update.gradients, update.variables)
            update = update._replace(gradients=[densify(each, of.shape) for each, of in pairs])
        anchors = _Anchors(update, self._grace)
        # Not a variable, which the checkpoints that a script has written so far would lack.
        count = state.count([anchors.steps], [0], update.gradients[0])[0][0]
        are_shared = anchors.ensure()
        with tf.control_dependencies([are_shared]):
            finite = tf.identity(update.finite)
        applied = apply_after_averaging(update, update.gradients, finite)

        step = count
        if update.global_step is not None:
            step = tf.cast(rule.read([update.global_step], [applied])[0], tf.int64) - 1
        is_due = finite & (tf.equal((count + 1) % self.every, 0) | ~are_shared)
        exchanged = one_of(
            [~is_due, is_due & ~are_shared, is_due & are_shared],
            rule.read(update.variables, [applied]),
            [
                lambda weights: rule.done([tf.identity(weights[0])]),
                anchors.exchange_whole,
                lambda weights: anchors.exchange_change(weights, step),
            ],
        )
        counted = rule.total_traffic(update, exchanged.traffic)
        with tf.control_dependencies([exchanged.finite, *(watch(counted) for watch in watchers)]):
            return Step(tf.group(state.commit([anchors.steps], [finite])[1]), finite, counted)


def _check(grace: Optional[Communicator]) -> None:
    if grace is None:
        return
    name, codec = type(grace.compressor).__name__, codec_of(grace.compressor)
    if isinstance(grace, Auto):
        problem = "'auto' weighs gradients here. The command line's --compressor auto does work"
    elif codec is not None and not isinstance(codec, ByteCodec):
        problem = f"{name} does not tell what one rank has sent"
    elif not is_fusable(grace.memory, "compensate", "update"):
        problem = f"the weights keep what is unsent, in place of {type(grace.memory).__name__}"
    else:
        return
    raise UsageError(f"Updates cannot be exchanged so: {problem}. Use the compressor 'topk+sign'.")


class _Anchors(Memory):
    """Stands in for the memory: it takes a from w, and holds what is unsent until w is written."""

    def __init__(self, update: Update, grace: Optional[Communicator]) -> None:
        self._update, self._grace = update, copy.copy(grace)
        self._gamma, self._scale, self._share = 1.0, 1.0, 0.0
        if self._grace is not None:
            feedback = self._grace.memory.fused_feedback()
            self._gamma = feedback.gamma if feedback else 1.0
            self._scale = self._gamma * self._grace.weight_in(Group())
            # An unbiased compressor's error is noise, which would grow if it were sent again.
            self._share = 0.0 if isinstance(self._grace.memory, NoneMemory) else 1 / self._scale
            self._grace.memory = self
        self._items = rule.items_of(update, update.variables, "change")
        first = min(item.key for item in self._items)
        self._are_set = slot_of(self, first, "has anchors")
        self.steps = slot_of(self, first, "steps")

    def ensure(self) -> tf.Tensor:
        """The first step takes the weights for anchors. Returns whether all ranks' are the same."""

        def start(weights: List[tf.Tensor]) -> ExchangeResult:
            wide, name = _as_float32(weights), collective_name(self._are_set)
            bits = [tf.cast(tf.bitcast(each, tf.int32), tf.int64) for each in wide]
            sums = Group().allgather(tf.add_n(list(map(tf.reduce_sum, bits)))[None], name)
            are_same = tf.reduce_all(tf.equal(sums, sums[0]))
            stored = [*map(_store, wide, self._slots()), _store(are_same, self._are_set)]
            with tf.control_dependencies(stored):
                return ExchangeResult([], tf.identity(are_same), no_traffic())

        is_first = state.read(self._are_set, 0.0) < 1
        return rule.once_voted_on(self._update, is_first, start).finite

    def exchange_whole(self, weights: List[tf.Tensor]) -> ExchangeResult:
        """For ranks that have started from different weights."""
        moved = self._adopt(rule.mean_over_ranks(self._update, _as_float32(weights), "weights"))
        return rule.done([_store(moved.finite, self._are_set)], moved)

    def exchange_change(self, weights: List[tf.Tensor], step: tf.Tensor) -> ExchangeResult:
        items = [item._replace(tensor=new) for item, new in zip(self._items, _as_float32(weights))]
        return self._adopt(rule.exchange(self._update, items, self._grace, step))

    def _adopt(self, exchanged: ExchangeResult) -> ExchangeResult:
        """After an Inf or NaN, all ranks' weights are NaN, as their gradients would have been."""
        weights, finite, _ = exchanged
        if self._grace is not None:
            with tf.device(HOST):
                move = cc_ops.load().gradwire_move_anchors
                weights, _ = move(weights, finite, self._slots(), self._share)
        written = [
            variable.assign(tf.cast(value, variable.dtype.base_dtype), read_value=False)
            for variable, value in zip(self._update.variables, weights)
        ]
        return rule.done(written, exchanged)

    def _slots(self) -> List[str]:
        items: Sequence[Item] = self._items if self._grace else ()
        return [slot_of(self, item.key, "anchor") for item in items]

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


def _store(value: tf.Tensor, slot: str) -> tf.Operation:
    with tf.device(HOST):
        return cc_ops.load().gradwire_import(tf.cast(value, tf.float32), slot)
