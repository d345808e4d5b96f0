"""The functions of a user's file, as the members of a task."""

import contextlib
import tempfile
from types import ModuleType
from typing import Any, Callable, Dict, Iterator

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.errors import UsageError, did_you_mean
from gradwire.pipelines.datasets.random_state import keeping_random_state
from gradwire.training import datasets
from gradwire.training.task import Metrics, Task

_TABLES = ("PARAMS", "PRESETS", "METRICS")


def members_of(module: ModuleType, model: str) -> Dict[str, Any]:
    names = vars(module)
    _check(names, model)
    members = {name: names[name] for name in _TABLES if name in names}
    members["input_fn"] = staticmethod(names["input_fn"])
    if "estimator_fn" in names:
        members["model_fn"] = _model_fn_of(names["estimator_fn"])
    else:
        members["model_fn"] = staticmethod(names["model_fn"])

    def serving_input_receiver_fn(task: Task) -> Any:
        return datasets.call_for(task, names["serving_input_receiver_fn"])

    def training_hooks(task: Task) -> Any:
        return datasets.call_for(task, names["training_hooks"])

    def on_evaluation(task: Task, step: int, metrics: Metrics) -> None:
        datasets.call_for(task, names["on_evaluation"], step=step, metrics=metrics)

    for method in (serving_input_receiver_fn, training_hooks, on_evaluation):
        if callable(names.get(method.__name__)):
            members[method.__name__] = method
    return members


def _check(names: Dict[str, Any], model: str) -> None:
    tasks = [
        name
        for name, value in names.items()
        if isinstance(value, type) and issubclass(value, Task) and value is not Task
    ]
    for needed in ("estimator_fn" if "estimator_fn" in names else "model_fn", "input_fn"):
        if not callable(names.get(needed)):
            hint = f" For its task, write --model {model}:{tasks[-1]}." if tasks else ""
            either = "model_fn, nor an estimator_fn" if needed == "model_fn" else needed
            raise UsageError(
                f"{model} has no function {either}.{hint or did_you_mean(needed, names)}"
            )


def _model_fn_of(estimator_fn: Callable[..., Any]) -> Callable[..., Any]:
    estimators: Dict[str, tf.estimator.Estimator] = {}

    def model_fn(task: Task, features: Any, labels: Any, mode: str, config: Any) -> Any:
        # A job makes its task again for each evaluation, and a Keras model is slow to convert.
        key = repr([config.model_dir, {**task.params, "grace": None}])
        if key not in estimators or mode == datasets.Modes.TRAIN:
            with _warning_if(config.is_chief and not estimators):
                estimators[key] = _made_by(estimator_fn, task)
        estimator = estimators[key]
        spec = estimator.model_fn(features, labels, mode, _with_our_rank(estimator, config))
        if mode == datasets.Modes.TRAIN:
            compat.warm_start(estimator)
        return spec

    return model_fn


def _made_by(estimator_fn: Callable[..., Any], task: Task) -> tf.estimator.Estimator:
    """In a graph of its own, where a Keras model's variables stay behind."""
    folder = tempfile.mkdtemp(dir=datasets.scratch_folder().name)
    with tf.Graph().as_default(), keeping_random_state(), compat.keras_weights_in(folder):
        datasets.seed_everything(task.params["seed"])
        estimator = datasets.call_for(task, estimator_fn)
    if not hasattr(estimator, "model_fn"):
        raise UsageError(f"estimator_fn must return an Estimator; got {estimator!r}.")
    return estimator


@contextlib.contextmanager
def _warning_if(is_news: bool) -> Iterator[None]:
    """An Estimator's constructor would say the same on each rank, and for each graph."""
    level = tf.logging.get_verbosity()
    tf.logging.set_verbosity(level if is_news else tf.logging.ERROR)
    try:
        yield
    finally:
        tf.logging.set_verbosity(level)


def _with_our_rank(estimator: tf.estimator.Estimator, config: Any) -> Any:
    """The job's config, unless the Estimator needs one of its own kind, as a TPU's does."""
    return config if isinstance(config, type(estimator.config)) else estimator.config
