"""Gives all ranks one model to start from."""

from typing import Sequence

import tensorflow.compat.v1 as tf

from gradwire.collectives import roles
from gradwire.collectives.buckets import in_buckets
from gradwire.collectives.group import Group
from gradwire.rank_state import rank_state


def copy_from(
    root: int, variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]
) -> tf.Operation:
    """Sets the variables to the root rank's `values`. They are matched between ranks by name."""
    group, keys = Group(), [f"{variable.name} copied" for variable in variables]
    shared = in_buckets(
        lambda vector, name: group.broadcast(vector, root, name), dict(zip(keys, values))
    )
    return tf.group([variable.assign(shared[key]) for variable, key in zip(variables, keys)])


def broadcast_and_start(root: int) -> tf.Operation:
    """Copies the root rank's global variables, and publishes the result for pair averaging."""
    roles.refuse_in_ensemble("a broadcast of the variables")
    variables = tf.global_variables()
    with tf.name_scope("gradwire_start"):
        op = copy_from(root, variables, [variable.read_value() for variable in variables])
        for publish in rank_state().publishers:
            with tf.control_dependencies([op]):
                op = publish()
    return op
