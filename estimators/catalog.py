"""What `--model` names: a built-in task, or a user's. Reading the list imports none of them."""

import functools
import importlib
from typing import TYPE_CHECKING, Any, Mapping, Tuple, Type

from gradwire.errors import UsageError, did_you_mean
from gradwire.estimators.classifier.params import declared_for
from gradwire.models.classifiers import CLASSIFIERS
from gradwire.user_code import Reference, is_importable, is_reference

if TYPE_CHECKING:
    from gradwire.training.task import Task

TASKS = {
    "unet": "gradwire.estimators.unet.task:UNetTask",
    "flow": "gradwire.estimators.flow.task:FlowTask",
    "ncf": "gradwire.estimators.ncf.task:NCFTask",
    **{name: f"gradwire.estimators.classifier.task:{name}" for name in CLASSIFIERS},
}
DEFAULT_MODEL = "unet"

# The job puts these into `params` itself.
_RESERVED = ("grace", "loss_scale", "precision", "sync")


def locate(model: str) -> str:
    """`--model` as a job stores it. Runs nothing."""
    return str(Reference.parse(model).located()) if is_reference(model) else model


def require_known(model: str) -> None:
    """Refuses a bare word that names neither a built-in task nor a module in sight."""
    if model not in TASKS and not is_reference(model) and not is_importable(model):
        raise UsageError(
            f"There is no model {model!r}.{did_you_mean(model, TASKS)} Name your own .py file or "
            f"module, or one of {', '.join(TASKS)}."
        )


def title(model: str) -> str:
    return Reference.parse(model).title


def declared_by(model: str) -> Tuple[Mapping[str, Any], Mapping[str, Any]]:
    """A built-in task's `PARAMS` and `PRESETS`, without TensorFlow."""
    if model in CLASSIFIERS:
        return declared_for(model)
    module = importlib.import_module(f"gradwire.estimators.{model}.params")
    return module.PARAMS, module.PRESETS


@functools.lru_cache(maxsize=None)
def task_class(model: str) -> Type["Task"]:
    from gradwire.training.plain_estimator import members_of
    from gradwire.training.task import Task

    reference = Reference.parse(TASKS.get(model, model))
    if reference.name:
        task = reference.load_class(Task)
    else:
        task = type(reference.title, (Task,), members_of(reference.load(), model))
    _check(task, model)
    return task


def _check(task: Type["Task"], model: str) -> None:
    if not task.defines("model_fn"):
        raise UsageError(f"{model} has no method model_fn.")
    if task.defines("input_fn") == task.defines("open_data"):
        raise UsageError(f"{model} must have either the method input_fn or open_data.")
    for table in ("PARAMS", "PRESETS", "METRICS"):
        value = getattr(task, table)
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise UsageError(f"{model}: {table} must be a dict with names for keys.")
    for name in _RESERVED:
        if name in task.PARAMS:
            raise UsageError(
                f"{model}: the job sets params[{name!r}] itself. Take it out of PARAMS."
            )
    for name, direction in task.METRICS.items():
        if direction not in ("max", "min"):
            raise UsageError(f'{model}: METRICS[{name!r}] must be "max" or "min".')
    known = {*task.PARAMS, "steps", "batch_size"}
    for preset, values in task.PRESETS.items():
        unknown = sorted(set(values) - known)
        if unknown:
            raise UsageError(
                f"{model}: the preset {preset} sets {unknown[0]}, which is not in PARAMS."
            )
