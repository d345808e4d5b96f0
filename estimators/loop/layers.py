"""Each layer's share of a step's bytes, and how much of it the compressor leaves out.

It is measured once, on one rank, after the last checkpoint: on what that rank would send next.
"""

import contextlib
import copy
import warnings
from typing import Dict, List, NamedTuple, Optional, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.compression import NoneCompressor
from gradwire.compression.engine.exchange import make_item
from gradwire.compression.engine.state import StateAccess
from gradwire.compression.engine.transaction import Options
from gradwire.compression.planning.probes import own_threads
from gradwire.errors import GradwireWarning
from gradwire.estimators.params import Params
from gradwire.estimators.train_op import Recorded, communicator_in
from gradwire.graphs import upstream
from gradwire.sparse import parts_of

FEWEST_STEPS = 50
"""In a shorter run, what is unsent is far from its usual size."""

_MOST_ELEMENTS = 1 << 26


class Layer(NamedTuple):
    name: str
    elements: int
    bytes: int
    error: Optional[float]
    """The norm of what is left out, over the norm of what there is to send."""


class LayerProbe:
    """Built in the training graph."""

    def __init__(self, recorded: Sequence[Recorded], params: Params) -> None:
        self._params, self._sync = params, params.get("sync") or "sgd"
        self._gradients = {of.name: own for each in recorded for own, of in each.own_gradients}
        self._weights = {of.name: of for each in recorded for _, of in each.own_gradients}
        self._state = StateAccess()
        self._before: Optional[Dict[str, np.ndarray]] = None
        sources = upstream(part.op for part in parts_of(list(self._gradients.values())))
        self._can_measure = (
            self._sync in ("sgd", "updates")
            and type(communicator_in(params).compressor) is not NoneCompressor
            and sum(of.shape.num_elements() for of in self._weights.values()) <= _MOST_ELEMENTS
            and not any(op.type.startswith("Horovod") for op in sources)
        )

    def before_last_step(self, session: tf.Session) -> None:
        if self._can_measure and self._sync == "updates":
            self._before = {key: np.copy(one) for key, one in session.run(self._weights).items()}

    def measure(self, session: tf.Session) -> List[Layer]:
        """Empty where it cannot be told. It may use up a batch."""
        if not self._can_measure or (self._sync == "updates" and self._before is None):
            return []
        with contextlib.suppress(tf.errors.OutOfRangeError), warnings.catch_warnings():
            warnings.simplefilter("ignore", GradwireWarning)
            return _compressed(self._to_send(session), self._params)
        return []

    def _to_send(self, session: tf.Session) -> Dict[str, np.ndarray]:
        """What is unsent, and one more gradient, or one more change like the last."""
        kept = self._state.get(session)

        def slot(name: str, like: np.ndarray) -> np.ndarray:
            return kept[name].reshape(like.shape) if name in kept else np.zeros_like(like)

        if self._before is not None:
            weights = session.run(self._weights).items()
            return {
                name: 2 * now - self._before[name] - slot(f"{name} change/anchor", now)
                for name, now in weights
            }
        gradients = {}
        for name, value in session.run(self._gradients).items():
            if not isinstance(value, (np.ndarray, np.generic)):  # The rows of an embedding.
                rows, value = value, np.zeros(self._weights[name].shape.as_list(), np.float32)
                np.add.at(value, rows.indices, rows.values)
            gradients[name] = value + slot(f"{name}/residual", value)
        return gradients


def _compressed(tensors: Dict[str, np.ndarray], params: Params) -> List[Layer]:
    grace = copy.copy(communicator_in(params))
    grace.dense_steps, grace.world_size = 0, None
    with tf.Graph().as_default(), tf.Session(config=own_threads()) as session:
        fed = {name: tf.placeholder(tf.float32, np.shape(one)) for name, one in tensors.items()}
        fetches = {}
        for name, tensor in {**fed, "": tf.zeros([0])}.items():
            item = make_item(grace, tensor, name or None)
            (result,), _, traffic = grace.exchange_items([item], Options(Group.alone()))
            fetches[name] = result, traffic.sent
        found = session.run(fetches, {fed[name]: tensors[name] for name in fed})
    header, layers = found.pop("")[1], []
    for name, (sent, count) in found.items():
        whole, left = (
            np.linalg.norm(np.ravel(one)) for one in (tensors[name], tensors[name] - sent)
        )
        has_error = grace.compressor.average and 0 < whole < np.inf and np.isfinite(left)
        error = float(left / whole) if has_error else None
        layers.append(Layer(name.rpartition(":")[0], sent.size, max(0, int(count - header)), error))
    return layers
