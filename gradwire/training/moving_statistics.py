"""Keeps a step that is not applied, and any Inf or NaN, out of batch normalisation's averages."""

from typing import Iterable, List

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.graphs import op_of, root_of, upstream

_INCREMENTS = {"AssignAdd", "AssignSub", "AssignAddVariableOp", "AssignSubVariableOp"}
ASSIGNMENTS = {"Assign", "AssignVariableOp", *_INCREMENTS}


def updates_if(condition: tf.Tensor) -> tf.Operation:
    """Runs the graph's `UPDATE_OPS`, which from now on change nothing unless `condition` holds."""
    updates = tf.group(tf.get_collection(tf.GraphKeys.UPDATE_OPS))
    if updates.control_inputs:
        guard_all(upstream([updates]), condition)
    return updates


def guard_all(ops: Iterable[tf.Operation], condition: tf.Tensor) -> None:
    """Guards the assignments among them.

    They are built already, so they cannot move into a `tf.cond`. Each is given a value instead
    that leaves its variable as it is. One that `condition` itself waits for, through the caller's
    control dependencies, can only be guarded against Inf and NaN.
    """
    earlier = upstream([condition.op])
    assignments = [op for op in ops if op.type in ASSIGNMENTS]
    with tf.control_dependencies(None), tf.name_scope("gradwire_guard_updates"):
        for op in sorted(assignments, key=lambda op: op.name):
            guard(op, tf.constant(True) if op in earlier else condition)


def never_updated(train_op: tf.Operation) -> List[str]:
    """The moving averages that a layer has built updates for, of which `train_op` runs none."""
    running = upstream([op_of(train_op)])
    updates = [
        op
        for op in train_op.graph.get_operations()
        if op.type in _INCREMENTS and "AssignMovingAvg" in op.name
    ]
    updated = {target_of(op) for op in updates if op in running}
    return sorted(set(map(target_of, updates)) - updated)


def target_of(assignment: tf.Operation) -> str:
    """The name of its variable's op."""
    return str(root_of(assignment.inputs[0]).name)


def guard(assignment: tf.Operation, condition: tf.Tensor) -> None:
    """From now on, `assignment` changes its variable only if `condition` holds."""
    variable, value = assignment.inputs
    if assignment.type in _INCREMENTS:
        harmless = tf.zeros([], value.dtype.base_dtype)
    elif variable.dtype == tf.resource:
        harmless = tf.raw_ops.ReadVariableOp(resource=variable, dtype=value.dtype)
    else:
        harmless = variable
    if value.dtype.is_floating:
        condition &= tf.reduce_all(tf.is_finite(value))
    compat.replace_input(assignment, 1, tf.where_v2(condition, value, harmless))
