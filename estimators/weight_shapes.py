"""The shapes of a model's trainable weights, which are those of its gradients."""

import dataclasses
from typing import Dict, Tuple

import tensorflow.compat.v1 as tf

from gradwire.estimators.settings import Settings
from gradwire.estimators.task import Task

Shapes = Dict[str, Tuple[int, ...]]


def of_task(task: Task) -> Shapes:
    with tf.Graph().as_default():
        task.model_fn(task.serving_input()[1], None, tf.estimator.ModeKeys.PREDICT, task.params)
        return {each.op.name: tuple(each.shape.as_list()) for each in tf.trainable_variables()}


def with_default_data(settings: Settings) -> Shapes:
    """Some sizes follow from the data, such as the number of classes."""
    derived = settings.task().open_data(None, settings.seed, False).derived_params
    return of_task(dataclasses.replace(settings, params={**settings.params, **derived}).task())
