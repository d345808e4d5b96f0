"""Has a script save the ranks' mean model, although one rank alone does the saving.

That rank asks the others for their weights. They answer from a thread while they train, and from a
copy once their session is closed, until all ranks have exited. The mean takes the place only of
what training has written last, so a variable that the script has restored or set stays as it is.
"""

import collections
import contextlib
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Counter, Dict, FrozenSet, List, NamedTuple, Optional, Sequence, Set

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.collectives import mailbox
from gradwire.collectives.group import Group
from gradwire.collectives.wire import Bytes
from gradwire.errors import tell, warn
from gradwire.graphs import edits_in, is_write, root_of, upstream, written_by
from gradwire.rank_state import rank_state
from gradwire.runtime.failure import end_rank

Weights = Dict[str, np.ndarray]
"""By the names of the variables' ops."""

# A rank that is behind gets this long for each further step, before it answers as it is.
_PATIENCE_SECONDS, _LOOK_SECONDS = 10.0, 0.02

_SAVES = ("Save", "SaveSlices", "SaveV2")
_READS = ("ReadVariableOp", "Identity", "VariableV2")
_QUESTION = "mean_model"
# Attributes, since a weak table would be cleared before a collected session is closed.
_OF_A_GRAPH, _OF_A_SESSION = "_gradwire_trained_graph", "_gradwire_training"

_lock = threading.RLock()
_started: Counter[str] = collections.Counter()
_trainings: "weakref.WeakValueDictionary[str, _Training]" = weakref.WeakValueDictionary()
_closed_last: List["_Training"] = []
"""It keeps that one alive, and its weights."""


def save_the_mean(key: str, step: tf.Operation, count: tf.Tensor) -> None:
    """All ranks call it. `count` is the number of times that a session has run `step`."""
    box = mailbox.current()
    if box:
        setattr(count.graph, _OF_A_GRAPH, _TrainedGraph(key, step, count))
        box.serve(_QUESTION, lambda *both: threading.Thread(target=_answer, args=both).start())
        compat.patch_sessions(_before_run, _before_close)


def fetch_before_shutdown() -> None:
    """For a script that shuts Horovod down, and then saves on its first rank."""
    for training in list(_trainings.values()):
        if training.kept is None and training.graph.is_first:
            training.mean()


def distance_between(models: Sequence[np.ndarray]) -> float:
    """The root mean square of their distances from their mean, over the norm of that mean."""
    mean = np.mean(models, 0, np.float64)
    squares = np.mean([np.sum(np.square(each - mean)) for each in models])
    return float(np.sqrt(squares / max(np.sum(np.square(mean)), np.finfo(float).tiny)))


class _Effect(NamedTuple):
    """Of one kind of run."""

    is_step: bool
    written: Set[str]
    saved: List[tf.Tensor]


class _TrainedGraph:
    def __init__(self, key: str, step: tf.Operation, count: tf.Tensor) -> None:
        self.members, self.is_first = Group().members, Group().rank == 0
        self.name = mailbox.name_among(self.members, key)
        self.count, self.state, self._step = count, rank_state(), step
        self.trained: Set[str] = set()
        """The variables that a run with the step writes."""
        self._runs: Dict[FrozenSet[tf.Operation], _Effect] = {}

    def effect_of(self, fetched: List[tf.Operation]) -> _Effect:
        run = frozenset(fetched)
        if run not in self._runs:
            ops = upstream(run)
            written = {each.name for op in ops if is_write(op) for each in written_by(op)}
            saved = [tensor for op in ops if op.type in _SAVES for tensor in op.inputs]
            self._runs[run] = _Effect(self._step in ops, written, saved)
            self.trained |= written if self._step in ops else set()
        return self._runs[run]


class _Training:
    """One session that takes steps. All ranks start theirs in one order, which names them."""

    def __init__(self, graph: _TrainedGraph, session: tf.Session) -> None:
        _started[graph.name] += 1
        self.graph, self.session = graph, weakref.ref(session)
        self.name = f"{graph.name} {_started[graph.name]}"
        self.kept: Optional[Weights] = None
        """Once the session is closed."""
        self._mean: Weights = {}
        self._steps_of_mean: Optional[int] = None
        _trainings[self.name] = self

    def weights(self, session: tf.Session) -> Weights:
        variables = {
            each.op.name: each
            for each in session.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
            if each.op.name in self.graph.trained and self.graph.state.is_of_the_model(each)
        }
        return {name: np.copy(value) for name, value in session.run(variables).items()}

    def weights_after(self, wanted: int) -> Weights:
        """After so many steps, or a few more."""
        steps, moved_at = -1, time.monotonic()
        while True:
            with _lock:
                session = self.session()
                if self.kept is not None or session is None:
                    return self.kept or {}
                now = int(session.run(self.graph.count))
                steps, moved_at = now, moved_at if now == steps else time.monotonic()
                if now >= wanted or time.monotonic() > moved_at + _PATIENCE_SECONDS:
                    return self.weights(session)
            time.sleep(_LOOK_SECONDS)

    def mean(self) -> Weights:
        """Empty if it cannot be had."""
        box, session = mailbox.current(), self.session()
        if box is None or session is None:
            return self._mean
        steps = int(session.run(self.graph.count))
        if steps == self._steps_of_mean:
            return self._mean
        asked = box.ask(_QUESTION, self.graph.members, pickle.dumps((self.name, steps)))
        # On another thread, since a fetch on one that is saving would be given the mean.
        with ThreadPoolExecutor(1) as pool:
            own = pool.submit(self.weights, session).result()
        models = [own, *(pickle.loads(part.content) for _, part in sorted(asked.result().items()))]
        names = sorted(set(own).intersection(*models))
        if names and self._steps_of_mean is None:
            flat = [np.concatenate([np.ravel(each[name]) for name in names]) for each in models]
            tell(
                f"gradwire: the script saves the mean of {len(models)} ranks' models, which are "
                f"{distance_between(flat):.2%} apart."
            )
        self._steps_of_mean = steps
        self._mean = {
            name: np.mean([each[name] for each in models], 0, np.float64).astype(own[name].dtype)
            for name in names
        }
        return self._mean


def _answer(question: Bytes, reply: Callable[[Bytes], None]) -> None:
    try:
        name, steps = pickle.loads(question)
        # A rank cannot finish its first step before all others have begun theirs.
        training = _trainings.get(name)
        weights = training.weights_after(steps) if training else {}
        reply(pickle.dumps(weights, pickle.HIGHEST_PROTOCOL))
    except BaseException as error:  # The asker would wait for ever.
        end_rank(error)


def _before_run(session: tf.Session, fetched: List[tf.Operation]) -> Dict[tf.Tensor, np.ndarray]:
    graph: Optional[_TrainedGraph] = getattr(session.graph, _OF_A_GRAPH, None)
    if graph is None:
        return {}
    is_step, written, saved = graph.effect_of(fetched)
    training: Optional[_Training] = getattr(session, _OF_A_SESSION, None)
    if is_step:
        setattr(session, _OF_A_SESSION, training or _Training(graph, session))
    elif not written.isdisjoint(graph.trained):
        edits_in(session).update(dict.fromkeys(written, int(session.run(graph.count))))
    elif training:
        weights = [op.outputs[0] for op in fetched if op.type in _READS]
        if weights and compat.is_saving_keras_model():
            saved = weights
        return _means_for(saved, training, session)
    return {}


def _before_close(session: tf.Session) -> None:
    training: Optional[_Training] = getattr(session, _OF_A_SESSION, None)
    if training:
        with _lock, contextlib.suppress(tf.errors.OpError):
            training.kept, _closed_last[:] = {}, [training]
            training.kept = training.weights(session)


def _means_for(
    saved: List[tf.Tensor], training: _Training, session: tf.Session
) -> Dict[tf.Tensor, np.ndarray]:
    """Feeds, and no assignment: a Supervisor saves on one thread while another trains."""
    names = {tensor: root_of(tensor).name for tensor in saved}
    wanted = training.graph.trained.intersection(names.values())
    steps = int(session.run(training.graph.count)) if wanted else 0
    wanted = {name for name in wanted if edits_in(session).get(name) != steps}
    mean = training.mean() if wanted else {}
    if wanted and not mean:
        warn(
            "The script saves this rank's own weights, and not the ranks' mean, since the others' "
            "are gone. Save before hvd.shutdown(), and before they close a later model's session."
        )
    return {tensor: mean[name] for tensor, name in names.items() if name in wanted and name in mean}
