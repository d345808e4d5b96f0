"""Keeps ranks with different data from drifting apart, after SCAFFOLD (Karimireddy et al. 2020).

Each rank subtracts a correction h from its gradient. When an exchange adds e to its weights:

    h <- h + kappa r e

r turns a change of the weights into a gradient. It is measured, so any optimizer will do. All ranks
use their mean r, and their e add up to 0. So do their h, which leaves the mean gradient as it was.
"""

from typing import List, Sequence

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.compression.communicators import Communicator
from gradwire.compression.engine.transaction import Item, slot_of
from gradwire.graphs import HOST
from gradwire.optimizers.rules import rule
from gradwire.optimizers.rules.rule import Update
from gradwire.rank_state import CORRECTION
from gradwire.sparse import Gradient, is_sparse

_GAUGE = f"gauge of the {CORRECTION}"
_RAREST_TURN = 1000
_ASSUMED_RATIO = 0.01


def kappa_for(grace: Communicator, every: int, delay: int) -> float:
    """h must change slowly beside the time that its effect takes to be sent and to arrive.

    Where a weight's turn comes only once in `_RAREST_TURN` steps, no kappa is reliably harmless.
    """
    sparsifier = getattr(grace.compressor, "sparsifier", grace.compressor)
    ratio = getattr(sparsifier, "compress_ratio", None)
    ratios = [ratio if isinstance(ratio, (int, float)) else _ASSUMED_RATIO]
    turn = every / min(ratios + list(getattr(sparsifier, "ratio_by_name", {}).values()))
    return 0.0 if round(turn) >= _RAREST_TURN else 1 / (50 + 16 * delay + 2.5 * turn)


class DriftCorrection:
    """An embedding gets none, which would make its gradient dense."""

    def __init__(self, update: Update, items: Sequence[Item], kappa: float) -> None:
        self._update, self._kappa = update, kappa
        self._places = [
            place
            for place, gradient in enumerate(update.gradients)
            if kappa and not is_sparse(gradient) and gradient.dtype.base_dtype == tf.float32
        ]
        # In the order of their names, in which all ranks send their r.
        self._places.sort(key=lambda place: items[place].key)
        self.slots = [""] * len(items)
        """For each variable, that of its h, if it has one."""
        for place in self._places:
            self.slots[place] = slot_of(self, items[place].key, CORRECTION)
        self._gauges = [slot_of(self, items[place].key, _GAUGE) for place in self._places]

    def corrected(self) -> List[Gradient]:
        gradients, places = list(self._update.gradients), self._places
        if places:
            weights = rule.read([self._update.variables[place] for place in places])
            own, slots = [gradients[at] for at in places], [self.slots[at] for at in places]
            with tf.device(HOST):
                results = cc_ops.load().gradwire_correct(own, weights, slots, self._gauges)
            for place, result in zip(places, results):
                gradients[place] = result
        return gradients

    def ratios(self, is_applied: tf.Tensor) -> tf.Tensor:
        """This rank's r. To run after the optimizer's step."""
        if not self._places:
            return tf.zeros([0])
        own = rule.read([self._update.variables[place] for place in self._places])
        with tf.device(HOST):
            return cc_ops.load().gradwire_gauge(own, is_applied, self._gauges)

    def gains(self, mean_ratios: tf.Tensor) -> tf.Tensor:
        """kappa r, for each variable."""
        places = tf.constant(self._places, tf.int32, [len(self._places), 1])
        return tf.scatter_nd(places, self._kappa * mean_ratios, [len(self.slots)])
