"""The models that `--model` names. Reading the list imports none of them."""

import importlib
from typing import TYPE_CHECKING, Type

from gradwire.errors import UsageError
from gradwire.models.classifiers import CLASSIFIERS

if TYPE_CHECKING:
    from gradwire.estimators.task import Task

TASKS = {
    "unet": ("gradwire.estimators.unet.task", "UNetTask"),
    "flow": ("gradwire.estimators.flow.task", "FlowTask"),
    "ncf": ("gradwire.estimators.ncf.task", "NCFTask"),
    **dict.fromkeys(CLASSIFIERS, ("gradwire.estimators.classifier.task", "ClassifierTask")),
}
DEFAULT_MODEL = "unet"


def task_class(model: str) -> Type["Task"]:
    if model not in TASKS:
        raise UsageError(f"There is no model {model!r}. Choose from {', '.join(TASKS)}.")
    module, name = TASKS[model]
    task: Type[Task] = getattr(importlib.import_module(module), name)
    return task.for_model(model)
