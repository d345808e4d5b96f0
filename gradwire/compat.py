"""Every private name of TensorFlow, Keras and Horovod that gradwire uses, each with its reason.

They are those of TensorFlow 1.15 and Horovod 0.28. Nothing else in gradwire may use one, so a new
version of either is checked against this file.
"""

import contextlib
from typing import Iterator, Optional

import tensorflow.compat.v1 as tf

# Editing a graph. TensorFlow has no public way to change an op once it is built.


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def replace_uses(old_tensor: tf.Tensor, new_tensor: tf.Tensor) -> None:
    """Every op that reads `old_tensor` reads `new_tensor`, but for the op that makes that."""
    for consumer in old_tensor.consumers():
        for index, tensor in enumerate(list(consumer.inputs)):
            if tensor is old_tensor and consumer is not new_tensor.op:
                replace_input(consumer, index, new_tensor)


def set_attr(op: tf.Operation, name: str, attr_value: tf.AttrValue) -> None:
    op._set_attr(name, attr_value)


# Reading a graph. Which `tf.cond` or `tf.while_loop` an op is in is recorded only privately.


def is_in_loop(op: tf.Operation) -> bool:
    """Whether `op` is inside a `tf.while_loop`."""
    context = op._get_control_flow_context()
    return context is not None and context.GetWhileContext() is not None


@contextlib.contextmanager
def beside(op: tf.Operation) -> Iterator[None]:
    """New ops are built in the branch or loop of `op` and on its device, and wait for nothing."""
    graph = op.graph
    # Clearing the control dependencies also leaves the present context, and returns to it after.
    with graph.as_default(), graph.control_dependencies(None), graph.device(None):
        graph._set_control_flow_context(op._get_control_flow_context())
        with graph.device(op.device):
            yield


def op_types(graph: tf.Graph) -> Iterator[str]:
    """With those in functions, which `as_graph_def` only lists by copying the whole graph."""
    yield from (op.type for op in graph.get_operations())
    for function in graph._functions.values():
        yield from (node.op for node in function.definition.node_def)


def partition_of(variable: tf.Variable) -> Optional[tf.Variable.SaveSliceInfo]:
    """The name and shape under which a part of a partitioned variable is saved."""
    return variable._save_slice_info
