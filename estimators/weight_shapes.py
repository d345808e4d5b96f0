"""The shapes of a model's trainable weights, which are those of its gradients."""

from typing import Dict, Tuple

import tensorflow.compat.v1 as tf

from gradwire.estimators.task import Task

Shapes = Dict[str, Tuple[int, ...]]


def of_task(task: Task) -> Shapes:
    with tf.Graph().as_default():
        task.model_fn(task.serving_input()[1], None, tf.estimator.ModeKeys.PREDICT, task.params)
        return {each.op.name: tuple(each.shape.as_list()) for each in tf.trainable_variables()}
