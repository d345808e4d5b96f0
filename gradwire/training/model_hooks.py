"""What a model function asks of its training session: its scaffold, its hooks and its saver."""

import os
from pathlib import Path
from typing import Any, Callable, Dict, List

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.checkpoints.session_guards import keep_events_apart
from gradwire.checkpoints.variables import saver_of
from gradwire.graphs import bare_feed

_CHECKS = ("ready_op", "ready_for_local_init_op")


def has_hooks(spec: tf.estimator.EstimatorSpec) -> bool:
    """On any rank."""
    return bool(spec.training_hooks or spec.training_chief_hooks)


class ModelHooks:
    """Built in the training graph.

    A `CheckpointSaverHook` for the job's own folder is not run, since its checkpoints would push
    the job's out. The job takes its saver and its listeners.
    """

    def __init__(self, spec: tf.estimator.EstimatorSpec, directory: Path, is_first: bool) -> None:
        self.saver = saver_of(spec.scaffold)
        self.hooks: List[tf.train.SessionRunHook] = []
        self.listeners: List[tf.train.CheckpointSaverListener] = []
        for hook in [*spec.training_hooks, *spec.training_chief_hooks]:
            folder = compat.directory_of(hook)
            if folder and os.path.realpath(folder) == os.path.realpath(directory):
                saver, listeners = compat.saver_and_listeners(hook)
                self.saver = saver or self.saver
                self.listeners += listeners
            elif is_first or hook in spec.training_hooks:
                self.hooks.append(hook)
        if has_hooks(spec):
            keep_events_apart(directory)

    def run_without_fetching(
        self, session: tf.Session, fetches: Any, feeds: Dict[Any, Any], **arguments: Any
    ) -> Any:
        """For a step's early batch. What a hook fetches may need the exchange, which is not due."""
        context = tf.train.SessionRunContext(tf.train.SessionRunArgs(fetches, feeds), session)
        for hook in self.hooks:
            wishes = hook.before_run(context)
            if wishes and wishes.feed_dict:
                feeds = {**feeds, **wishes.feed_dict}
        return session.run(fetches, feeds, **arguments)


class RestoringScaffold:
    """A scaffold whose session calls `restore` where TensorFlow would read a checkpoint.

    That is before the local variables are set and before any hook sees the session. Its `init_fn`
    is left to `restore`, which needs it only for a new job.
    """

    def __init__(
        self, spec: tf.estimator.EstimatorSpec, restore: Callable[[tf.Session], None]
    ) -> None:
        scaffold = spec.scaffold
        starts = scaffold.init_fn, scaffold.init_op, scaffold.local_init_op
        is_seen = has_hooks(spec) or any(each is not None for each in starts)
        self._scaffold, self._restore = scaffold if is_seen else _unseen(scaffold), restore
        self.init_feed_dict = {
            **bare_feed(tf.get_default_graph()),
            **(scaffold.init_feed_dict or {}),
        }
        self._skipped = (
            [] if is_seen else [name for name in _CHECKS if getattr(scaffold, name) is None]
        )
        if not is_seen and not _has_local_state():
            self._skipped.append("local_init_op")
        self._variables = tf.global_variables() if scaffold.init_op is not None else []
        self._are_set = [tf.is_variable_initialized(each) for each in self._variables]

    def init_fn(self, session: tf.Session) -> None:
        # The model's own `init_op` knows nothing of the variables that were built after it.
        pairs = zip(self._variables, session.run(self._are_set))
        session.run([each.initializer for each, is_set in pairs if not is_set])
        self._restore(session)

    def __getattr__(self, name: str) -> Any:
        return None if name in self._skipped else getattr(self._scaffold, name)


def _has_local_state() -> bool:
    keys = tf.GraphKeys
    kinds = keys.LOCAL_VARIABLES, keys.TABLE_INITIALIZERS, keys.LOCAL_RESOURCES, keys.LOCAL_INIT_OP
    return any(map(tf.get_collection, kinds))


def _unseen(scaffold: tf.train.Scaffold) -> tf.train.Scaffold:
    """Without a second saver and the checks that all is set, which are a sixth of a graph."""
    nothing = tf.constant([], tf.string)
    parts = dict.fromkeys(_CHECKS, nothing)
    parts["saver"] = tf.train.Saver([], allow_empty=True)
    missing = {name: part for name, part in parts.items() if getattr(scaffold, name) is None}
    return tf.train.Scaffold(**missing, copy_from_scaffold=scaffold)
