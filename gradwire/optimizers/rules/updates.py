"""Each rank runs the optimizer on its own gradient, and the ranks exchange the weights' change.

They share an anchor a, the sum of all that was sent. With rank i's weights w:

    w <- Opt(w, g),    s = C(w - a),    d = mean of s,    w <- w - s + d,    a <- a + d

What C leaves out stays in the rank's weights, so the exchange does not move the ranks' mean of w.
It joins Sparse Ternary Compression (Sattler et al. 2019) and CocktailSGD (Wang et al. 2023).

With a delay, a rank adds s to its anchor at once, and d - s to both once d has arrived.
"""

import functools
from typing import Callable, List, Optional

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.collectives.group import Group
from gradwire.compression.communicators import Allgather, Communicator
from gradwire.compression.compiled import NoneCompressor
from gradwire.compression.compressor import codec_of
from gradwire.compression.engine import state
from gradwire.compression.engine.branches import one_of
from gradwire.compression.engine.codecs import ByteCodec
from gradwire.compression.engine.plan import is_fusable
from gradwire.compression.engine.traffic import Traffic
from gradwire.compression.engine.transports import Sliced
from gradwire.compression.planning.auto import Auto
from gradwire.errors import UsageError
from gradwire.optimizers.rules import mean_saving, rule
from gradwire.optimizers.rules.anchors import UpdateExchange
from gradwire.optimizers.rules.drift import kappa_for
from gradwire.optimizers.rules.models import for_changes
from gradwire.optimizers.rules.rule import Rule, Step, Update
from gradwire.rank_state import rank_state
from gradwire.sparse import densify

MOST_DELAY = 1000
COUNT_OF_A_SKIP = "gradwire_count_skipped"
"""Names the op that counts a step which this rank's optimizer has skipped."""

watchers: List[Callable[[Traffic], tf.Tensor]] = []
"""Each is given a step's traffic as the step is built, and returns a tensor to run with it."""


class Updates(Rule):
    """The exchange ends every `every`-th step. Without compression it is the ranks' mean.

    Its result is used at the first exchange that is at least `delay` steps later.
    """

    skips_alone = True

    def __init__(
        self,
        every: int = 1,
        grace: Optional[Communicator] = None,
        sparse_as_dense: bool = False,
        delay: int = 0,
        corrects_drift: bool = True,
    ) -> None:
        self.every, self._sparse_as_dense = arguments.count("sync_every", every), sparse_as_dense
        self._delay = arguments.whole("sync_delay", delay, 0, MOST_DELAY)
        self._corrects_drift = corrects_drift
        _check(grace)
        self._grace = for_changes(grace)
        if delay and obstacle_to_delay(grace):
            raise UsageError(f"sync_delay must be 0 here: {obstacle_to_delay(grace)}.")

    def step(self, update: Update) -> Step:
        rank_state().may_differ = True
        if self._sparse_as_dense:
            pairs = zip(update.gradients, update.variables)
            update = update._replace(gradients=[densify(each, of.shape) for each, of in pairs])
        exchange = self._exchange_for(update)
        # Not a variable, which the checkpoints that a script has written so far would lack.
        count = state.count([exchange.steps], [0], update.gradients[0])[0][0]
        are_shared = exchange.ensure_anchors()
        with tf.control_dependencies([are_shared]):
            finite = tf.identity(update.finite)
        with tf.control_dependencies([finite]):
            applied = update.apply(exchange.drift.corrected(), finite)
        rank_state().optimizer_slots.update(each.name for each in update.slots())

        step = count
        if update.global_step is not None:
            with tf.control_dependencies([applied]):
                missed = tf.cast(~finite, update.global_step.dtype.base_dtype)
                applied = tf.assign_add(update.global_step, missed, name=COUNT_OF_A_SKIP).op
            step = tf.cast(rule.read([update.global_step], [applied])[0], tf.int64) - 1
        with tf.control_dependencies([applied]):
            ratios = tf.identity(exchange.drift.ratios(finite))
        is_due = tf.equal((count + 1) % self.every, 0) | ~are_shared
        weights_in = functools.partial(rule.read_in_branch, update.variables)
        exchanged = one_of(
            [~is_due, is_due & ~are_shared, is_due & are_shared],
            [ratios],
            [
                lambda given: rule.done([tf.identity(given[0])]),
                lambda given: exchange.of_whole(weights_in(given[0])),
                lambda given: exchange.of_change(weights_in(given[0]), given[0], step),
            ],
        )
        counted = rule.total_traffic(update, exchanged.traffic)
        with tf.control_dependencies([exchanged.finite, *(watch(counted) for watch in watchers)]):
            op = tf.group(state.commit([exchange.steps], [True])[1])
            loss = exchange.mean_loss()
        if update.loss is None and Group().size > 1:  # A job saves its own checkpoints.
            with tf.init_scope():
                digits = state.read(exchange.steps, tf.zeros([2]))
                mean_saving.save_the_mean(exchange.key, op, digits[0] + 2**24 * digits[1])
        return Step(op, finite, counted, loss=loss)

    def _exchange_for(self, update: Update) -> UpdateExchange:
        group, grace = Group().by_messages(), self._grace
        length = -(-self._delay // self.every) if group.size > 1 else 0
        if length and not group.uses_messages:
            raise UsageError(
                "sync_delay needs Horovod on MPI, mpi4py, and gradwire's hvd.init() without comm=. "
                "Start the job with `gradwire launch`, or leave sync_delay at 0."
            )
        if length and grace is None:
            grace = Allgather(NoneCompressor())
        is_corrected = self._corrects_drift and group.size > 1
        kappa = kappa_for(grace, self.every, length * self.every) if grace and is_corrected else 0.0
        return UpdateExchange(update, group, grace, length, kappa)


def obstacle_to_delay(grace: Optional[Communicator]) -> Optional[str]:
    """Why its exchange cannot be used later than it is made, if so."""
    if grace is None:
        return None
    if grace.fused_plan() is None:
        return "a delay needs the built-in compressors and communicators"
    if isinstance(grace.fused_transport, Sliced):
        return "alltoall has a second round, which waits for the first"
    if grace.dense_steps or grace.dense_below or grace.dense_names:
        return "what dense_steps, dense_below and dense_names leave uncompressed is waited for"
    return None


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
