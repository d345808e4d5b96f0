"""Tasks with their parameters, and trained models whose answers are known."""

import dataclasses

from gradwire.training.trained import Model, ModelOptions
from tests.jobs.commands import spec_of


def task_of(model, preset="default", **params):
    spec = spec_of(model=model, preset=preset)
    return dataclasses.replace(spec, derived_params=params).task()


def model_of(task, folder, data=None, skip=False):
    return Model(task, folder, ModelOptions(lambda: data, skip))


def answering(function, task, data=None, skip=False):
    """A model that has `function` in place of a network."""
    kind = type("Known", (Model,), {"__call__": staticmethod(function)})
    return kind(task, None, ModelOptions(lambda: data, skip))
