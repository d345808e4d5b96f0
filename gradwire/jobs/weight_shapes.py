"""The shapes of a model's trainable weights, which are those of its gradients."""

import dataclasses
from typing import Dict

import tensorflow.compat.v1 as tf

from gradwire.compression.planning.probes import Shape, Table
from gradwire.estimators.task import Task
from gradwire.jobs.spec import Settings

Shapes = Dict[str, Shape]


def of_task(task: Task) -> Shapes:
    with tf.Graph().as_default():
        task.model_fn(task.serving_input()[1], None, tf.estimator.ModeKeys.PREDICT, task.params)
        batch_size = task.params["batch_size"]
        return {each.op.name: _shape_of(each, batch_size) for each in tf.trainable_variables()}


def _shape_of(variable: tf.Variable, batch_size: int) -> Shape:
    shape = tuple(variable.shape.as_list())
    readers = variable.op.outputs[0].consumers()
    ids = [op.inputs[1].shape[1:] for op in readers if op.type == "ResourceGather"]
    lookups = batch_size * sum(each.num_elements() or 1 for each in ids)
    return Table(shape, lookups) if lookups else shape


def with_default_data(settings: Settings) -> Shapes:
    """Some sizes follow from the data, such as the number of classes."""
    derived = settings.task().open_data(None, settings.seed, False).derived_params
    return of_task(dataclasses.replace(settings, params={**settings.params, **derived}).task())
