"""Moves each rank's weights towards the ranks' mean, in full or by their compressed change.

With compression the ranks share an anchor a, the last model that they agreed on:

    d = mean of C(alpha (w - a) + e),    w <- a + d + (1 - alpha) (w - a),    a <- a + d

If C loses nothing, that is w <- (1 - alpha) w + alpha mean w for any a. What C leaves out stays in
the residual e, so the ranks' mean of w + e is the same before and after.
"""

from typing import List, Optional

import tensorflow.compat.v1 as tf

from gradwire.compression.communicators import Communicator
from gradwire.compression.compiled import NoneCompressor
from gradwire.compression.compressors.dgc import DgcMemory
from gradwire.compression.compressors.signs import EFSignSGDMemory
from gradwire.compression.engine.branches import either
from gradwire.compression.engine.traffic import ExchangeResult
from gradwire.compression.memory import NoneMemory, ResidualMemory, usual_memory
from gradwire.errors import UsageError
from gradwire.optimizers.rules import rule
from gradwire.optimizers.rules.rule import Update


def for_changes(grace: Optional[Communicator]) -> Optional[Communicator]:
    """`grace`, if it can carry a model's change; or None, if it compresses nothing."""
    if grace is None or (type(grace.compressor) is NoneCompressor and grace.fused_transport):
        return None
    compressor, memory = grace.compressor, grace.memory
    name = type(compressor).__name__
    if not compressor.average or getattr(compressor, "learning_rate_factor", 1) != 1:
        problem = f"{name} needs a learning rate of its own, and a change has none"
    elif isinstance(memory, DgcMemory):
        problem = "DgcMemory adds momentum, which would apply a change several times"
    elif getattr(compressor, "momentum_factor", 0):
        problem = f"{name} would apply it several times, unless momentum_factor=0"
    elif (
        isinstance(memory, ResidualMemory)
        and not isinstance(memory, EFSignSGDMemory)  # Its compressor undoes its gamma.
        and (memory.beta, memory.gamma) != (1, 1)
    ):
        problem = "a memory whose beta or gamma is not 1 would alter it"
    elif isinstance(memory, NoneMemory) and not isinstance(usual_memory(compressor), NoneMemory):
        problem = f"without a memory, what {name} leaves out would be lost"
    else:
        return grace
    raise UsageError(
        f"This rule compresses the change of the weights: {problem}. Use TopKCompressor with "
        "ResidualMemory(), which is compressor 'topk' with memory 'residual', or synchronous SGD."
    )


def average_models(
    update: Update, is_due: tf.Tensor, alpha: float, grace: Optional[Communicator] = None
) -> ExchangeResult:
    """Its `finite` is known once the weights are written. If it is false, none has changed."""
    averaging = _Plain(update, alpha) if grace is None else _Compressed(update, alpha, grace)
    weights = rule.read(update.variables)
    return rule.once_voted_on(update, is_due & update.finite, weights, averaging.run)


class _Plain:
    def __init__(self, update: Update, alpha: float) -> None:
        self._update, self._alpha = update, alpha

    def run(self, weights: List[tf.Tensor]) -> ExchangeResult:
        exchanged = rule.mean_over_ranks(self._update, weights, "weights")
        return self._adopt(exchanged, exchanged.results, weights, exchanged.results)

    def _adopt(
        self,
        exchanged: ExchangeResult,
        agreed: List[tf.Tensor],
        weights: List[tf.Tensor],
        origins: List[tf.Tensor],
    ) -> ExchangeResult:
        """Each rank keeps 1 - alpha of its distance from `origins`."""
        moved = [
            shared if self._alpha == 1 else shared + (1 - self._alpha) * (weight - origin)
            for shared, weight, origin in zip(agreed, weights, origins)
        ]
        written = rule.assign_if(exchanged.finite, self._update.variables, moved)
        with tf.control_dependencies([written]):
            return rule.done(self._remember(exchanged.finite, agreed), exchanged)

    def _remember(self, finite: tf.Tensor, agreed: List[tf.Tensor]) -> List[tf.Tensor]:
        return []


class _Compressed(_Plain):
    """The first averaging is in full and sets the anchor, wherever the weights came from."""

    def __init__(self, update: Update, alpha: float, grace: Communicator) -> None:
        super().__init__(update, alpha)
        self._grace = grace
        self._has_anchor = rule.own_variable("gradwire_has_anchor", tf.int64)
        self._anchors = [
            rule.own_variable(f"gradwire_anchor/{each.op.name}", each.dtype.base_dtype, each.shape)
            for each in update.variables
        ]

    def run(self, weights: List[tf.Tensor]) -> ExchangeResult:
        return either(self._has_anchor.read_value() > 0, weights, self._send_change, super().run)

    def _send_change(self, weights: List[tf.Tensor]) -> ExchangeResult:
        anchors = rule.read(self._anchors)
        changes = [self._alpha * (weight - anchor) for weight, anchor in zip(weights, anchors)]
        exchanged = rule.mean_over_ranks(self._update, changes, "change", self._grace)
        agreed = [anchor + change for anchor, change in zip(anchors, exchanged.results)]
        return self._adopt(exchanged, agreed, weights, anchors)

    def _remember(self, finite: tf.Tensor, agreed: List[tf.Tensor]) -> List[tf.Tensor]:
        variables = [*self._anchors, self._has_anchor]
        return [rule.assign_if(finite, variables, [*agreed, tf.constant(1, tf.int64)])]
