"""Each layer's share of a step's bytes, and how much of it the compressor leaves out.

It is measured once, on one rank, after the last checkpoint: on what that rank would send next.
"""

import contextlib
import copy
import warnings
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group, is_collective
from gradwire.compression import Communicator, NoneCompressor
from gradwire.compression.engine.exchange import make_item
from gradwire.compression.engine.state import StateAccess
from gradwire.compression.engine.transaction import ExchangeOptions
from gradwire.compression.planning.probes import own_session
from gradwire.errors import GradwireWarning
from gradwire.graphs import run_bare, upstream
from gradwire.sparse import densify, parts_of
from gradwire.training.minimization import Minimization
from gradwire.training.params import Params

FEWEST_STEPS = 50
"""In a shorter run, what is unsent is far from its usual size."""

_MOST_ELEMENTS = 1 << 26


class Layer(NamedTuple):
    name: str
    elements: int
    bytes: int
    error: Optional[float]
    """The norm of what is left out, over the norm of what there is to send."""


class _Backlog(NamedTuple):
    whole: np.ndarray
    """All that there is to send."""
    rows: Optional[Tuple[np.ndarray, np.ndarray]] = None
    """Of an embedding, the values and indices of its gradient, which decide what is sent."""
    residual: Optional[np.ndarray] = None


class LayerProbe:
    """Built in the training graph."""

    def __init__(self, recorded: Sequence[Minimization], params: Params) -> None:
        self._grace, self._sync = recorded[0].grace, params.get("sync") or "sgd"
        self._gradients = {of.name: own for each in recorded for own, of in each.descent.pairs}
        self._weights = {of.name: of for each in recorded for _, of in each.descent.pairs}
        self._state, self._step = StateAccess(), tf.train.get_global_step()
        self._before: Optional[Dict[str, np.ndarray]] = None
        sources = upstream(part.op for part in parts_of(list(self._gradients.values())))
        self._can_measure = (
            self._sync in ("sgd", "updates")
            and type(self._grace.compressor) is not NoneCompressor
            and not recorded[0].descent.means.additions
            and sum(of.shape.num_elements() for of in self._weights.values()) <= _MOST_ELEMENTS
            and not any(map(is_collective, sources))
        )

    def before_last_step(self, session: tf.Session) -> None:
        if self._can_measure and self._sync == "updates":
            self._before = {
                key: np.copy(one) for key, one in run_bare(session, self._weights).items()
            }

    def measure(self, session: tf.Session) -> List[Layer]:
        """Empty where it cannot be told. It may use up a batch."""
        if not self._can_measure or (self._sync == "updates" and self._before is None):
            return []
        with contextlib.suppress(tf.errors.OutOfRangeError), warnings.catch_warnings():
            warnings.simplefilter("ignore", GradwireWarning)
            pending = self._to_send(session)
            return _compressed(pending, run_bare(session, self._step), self._grace)
        return []

    def _to_send(self, session: tf.Session) -> Dict[str, _Backlog]:
        """What is unsent, and one more gradient, or one more change like the last."""
        kept = self._state.get(session)

        def slot(name: str, like: np.ndarray) -> np.ndarray:
            return kept[name].reshape(like.shape) if name in kept else np.zeros_like(like)

        if self._before is not None:
            weights = run_bare(session, self._weights).items()
            return {
                name: _Backlog(2 * now - self._before[name] - slot(f"{name} change/anchor", now))
                for name, now in weights
            }
        gradients = {}
        for name, value in run_bare(session, self._gradients).items():
            rows = None
            if not isinstance(value, (np.ndarray, np.generic)):
                rows = value.values, value.indices
                value = np.zeros(self._weights[name].shape.as_list(), np.float32)
                np.add.at(value, rows[1], rows[0])
            residual = f"{name}/residual"
            gradients[name] = _Backlog(value + slot(residual, value), rows, kept.get(residual))
        return gradients


def _compressed(pending: Dict[str, _Backlog], step: int, grace: Communicator) -> List[Layer]:
    grace = copy.copy(grace)
    grace.dense_steps, grace.world_size = 0, None
    with own_session() as session:
        options = ExchangeOptions(Group.alone(), step=tf.constant(step, tf.int64))
        fetches, feed, residuals = {}, {}, {}
        for name, (whole, rows, residual) in {**pending, "": _Backlog(np.zeros(0))}.items():
            values = whole if rows is None else rows[0]
            tensor = tf.placeholder(tf.float32, np.shape(values))
            feed[tensor] = values
            if rows is not None:
                tensor = tf.IndexedSlices(tensor, tf.constant(rows[1]), tf.constant(whole.shape))
                if residual is not None:
                    residuals[f"{name}/residual"] = residual
            item = make_item(grace, tensor, name or None, tf.TensorShape(np.shape(whole)))
            (result,), _, traffic = grace.exchange_items([item], options)
            fetches[name] = densify(result, item.shape), traffic.sent
        if residuals:
            StateAccess().set(session, residuals)
        found = session.run(fetches, feed)
    header, layers = found.pop("")[1], []
    for name, (sent, count) in found.items():
        wanted = pending[name].whole
        norm, left = (np.linalg.norm(np.ravel(one)) for one in (wanted, wanted - sent))
        has_error = grace.compressor.average and 0 < norm < np.inf and np.isfinite(left)
        error = float(left / norm) if has_error else None
        layers.append(Layer(name.rpartition(":")[0], sent.size, max(0, int(count - header)), error))
    return layers
