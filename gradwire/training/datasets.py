"""Calls a task's functions as Estimator would, and says what is wrong with their results."""

import functools
import inspect
import random
import tempfile
from typing import Any, Callable, Dict, List, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.graphs import per_graph
from gradwire.pipelines.source import ExampleSource
from gradwire.training.minimization import Minimizations
from gradwire.training.model_hooks import has_hooks
from gradwire.training.takeover import Takeover
from gradwire.training.task import Task
from gradwire.user_code import call_with

Modes = tf.estimator.ModeKeys
Arrays = Dict[str, tf.Tensor]
Feeds = Dict[tf.Tensor, np.ndarray]


def placeholders_for(source: ExampleSource) -> Tuple[Arrays, Arrays]:
    """For a batch of its examples; and that batch as the source finishes it."""
    fed = {
        name: tf.placeholder(dtype, [None, *shape])
        for name, (dtype, shape) in source.signature.items()
    }
    return fed, source.finish(dict(fed))


def seed_everything(seed: int) -> None:
    tf.set_random_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def split_element(element: Any) -> Tuple[Any, Any]:
    """Features and labels, by Estimator's rule."""
    if not isinstance(element, (tuple, list)) or hasattr(element, "_fields"):
        return element, None
    if len(element) != 2:
        raise UsageError(
            f"input_fn's batches have {len(element)} parts. They must be (features, labels), or "
            "the features alone. Put several features into a dict."
        )
    return element[0], element[1]


def count_examples(features: Any) -> tf.Tensor:
    """Of one batch."""
    for each in tf.nest.flatten(features):
        if isinstance(each, tf.RaggedTensor):
            return each.nrows()
        if each.shape.ndims != 0:
            return tf.shape(each, out_type=tf.int64)[0]
    return tf.constant(1, tf.int64)


def ops_of(features: Any, labels: Any) -> List[tf.Operation]:
    parts = tf.nest.flatten([features, labels], expand_composites=True)
    return [part.op for part in parts if isinstance(part, tf.Tensor)]


def build_model(task: Task, features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
    """Calls `model_fn` as Estimator would. In training, its gradients are then exchanged."""
    tf.train.get_or_create_global_step()
    if mode != Modes.TRAIN:
        return _spec_of(task, features, labels, mode)
    per_graph(Minimizations).prefers_own_grace = task.prefers_own_grace
    takeover = Takeover(task.params, ops_of(features, labels))
    with takeover.watching():
        spec = _spec_of(task, features, labels, mode)
    spec = spec._replace(train_op=takeover.edit(spec.train_op, spec.loss, has_hooks(spec)))
    return spec._replace(training_hooks=[*spec.training_hooks, *task.training_hooks()])


def _spec_of(task: Task, features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
    spec = call_for(task, task.model_fn, features=features, labels=labels, mode=mode)
    if hasattr(spec, "as_estimator_spec"):  # A TPUEstimatorSpec.
        spec = spec.as_estimator_spec()
    if not isinstance(spec, tf.estimator.EstimatorSpec):
        raise UsageError(f"model_fn must return an EstimatorSpec; in {mode} mode, got {spec!r}.")
    return spec


class _RankConfig(tf.estimator.RunConfig):
    """It describes a lone worker otherwise, since gradwire shares out the input."""

    @property
    def is_chief(self) -> bool:
        return Group().rank == 0


def call_for(task: Task, function: Callable[..., Any], **offered: Any) -> Any:
    """Also offers `config`, and a copy of `params`, so that no call sees another's changes."""
    config = None
    if "config" in inspect.signature(function).parameters:
        folder = task.model_dir or scratch_folder().name
        config = _RankConfig(model_dir=str(folder), tf_random_seed=task.params["seed"])
    return call_with(function, **{"params": dict(task.params), **offered}, config=config)


@functools.lru_cache(maxsize=None)
def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """This process's own. It also serves a command that has no model directory."""
    return tempfile.TemporaryDirectory(prefix="gradwire-")
