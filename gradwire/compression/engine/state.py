"""State that belongs to one rank, such as residuals.

It lives in named slots inside the session (cc_ops/kernels/state.h), not in variables. So it needs
no initialiser, and no broadcast or `Saver` touches it. The graph's `RankState` lists the slots.
"""

from typing import Dict, Iterable, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.errors import UsageError
from gradwire.graphs import HOST, load_all, run_bare
from gradwire.rank_state import RankState, rank_state
from gradwire.sparse import Gradient, values_of, with_values


def read(slot: str, like: tf.Tensor) -> tf.Tensor:
    """The slot's float32 value in the shape of `like`: zeros, until one is committed."""
    with tf.device(HOST):
        return cc_ops.load().gradwire_read(tf.cast(like, tf.float32), slot)


def stage(slot: str, value: tf.Tensor) -> tf.Operation:
    """Offers the slot's next value to a later `commit`."""
    with tf.device(HOST):
        return cc_ops.load().gradwire_stage(tf.cast(value, tf.float32), slot)


def assign(slot: str, value: tf.Tensor) -> tf.Operation:
    """At once, whatever becomes of the step."""
    with tf.device(HOST):
        return cc_ops.load().gradwire_import(tf.cast(value, tf.float32), slot)


def count(slots: Sequence[str], salts: Sequence[int], after: Gradient) -> List[tf.Tensor]:
    """The slots' counts of committed steps, and random streams from them. It stages one more."""
    with tf.device(HOST), tf.control_dependencies([tf.identity(values_of(after))]):
        return list(cc_ops.load().gradwire_count(slots=slots, salts=salts))


def commit(
    slots: Iterable[str], finite: Sequence[tf.Tensor], values: Sequence[Gradient] = ()
) -> Tuple[List[Gradient], tf.Tensor]:
    """Adopts the staged values if every flag is true; if not, drops them and makes `values` NaN.

    Returns the values and whether every flag was true.
    """
    with tf.device(HOST):
        results, all_finite = cc_ops.load().gradwire_commit(
            list(map(values_of, values)), finite, slots=list(slots)
        )
    return list(map(with_values, values, results)), all_finite


@tf.RegisterGradient("GradwireCommit")
def _refuse_gradient(op: tf.Operation, *gradients: tf.Tensor) -> None:
    raise UsageError(
        "Exchanged gradients and IndexedSlices have no gradient of their own. Use tf.stop_gradient "
        "on them, or hvd.allreduce on a dense tensor, which has one."
    )


class StateAccess:
    """Copies the default graph's state out of a session, and into one, as flat arrays by name."""

    def __init__(self, state: Optional[RankState] = None) -> None:
        state = state or rank_state()
        self._slots = list(state.slots)
        self._variables = dict(state.adopted_variables)
        self._lines = dict(state.lines)
        self.names = [*self._slots, *self._variables, *self._lines]
        with tf.name_scope("gradwire_state"), tf.device(HOST):
            self._slot = tf.placeholder(tf.string, [])
            self._value = tf.placeholder(tf.float32, [None])
            self._export = cc_ops.load().gradwire_export(self._slot)
            self._import = cc_ops.load().gradwire_import(self._value, self._slot)

    def get(self, session: tf.Session) -> Dict[str, np.ndarray]:
        """Slots that no step has used yet are left out."""
        values: Dict[str, np.ndarray] = {
            slot: run_bare(session, self._export, {self._slot: slot}) for slot in self._slots
        }
        run_bare(session, [each.initialise_once for each in self._variables.values()])
        variables = run_bare(
            session, {name: each.variable for name, each in self._variables.items()}
        )
        values.update({name: np.asarray(value) for name, value in variables.items()})
        values.update({name: line.get() for name, line in self._lines.items()})
        return {name: value for name, value in values.items() if value.size}

    def set(self, session: tf.Session, values: Dict[str, np.ndarray]) -> None:
        for slot in self._slots:
            run_bare(session, self._import, {self._slot: slot, self._value: values.get(slot, [])})
        for name, line in self._lines.items():
            line.set(values.get(name, np.empty(0, np.uint8)))
        saved = [name for name in self._variables if name in values]
        load_all(session, [(self._variables[name].variable, values[name]) for name in saved])
