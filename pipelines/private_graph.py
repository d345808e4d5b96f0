"""TensorFlow ops as plain functions, for the threads that load examples."""

from typing import Any, Callable, List, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from gradwire.graphs import host_only

_CALLING_THREAD = -1


def private_session(graph: tf.Graph) -> tf.Session:
    """A session on the CPU alone.

    A process's first session sizes the thread pools of all later ones, so this one leaves the
    counts to TF_NUM_INTRAOP_THREADS and TF_NUM_INTEROP_THREADS.
    """
    return tf.Session(graph=graph, config=host_only())


class _Function(tf.Session._Callable):
    def __del__(self) -> None:
        """Its session frees it. TensorFlow's destructor prints a traceback as Python exits."""


def as_function(
    session: tf.Session, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]
) -> Callable[..., List[Any]]:
    """A function that runs on the thread that calls it, without the GIL.

    It takes arrays of exactly the inputs' types; a string is an array of type object.
    """
    options = CallableOptions(
        feed=[tensor.name for tensor in inputs], fetch=[tensor.name for tensor in outputs]
    )
    options.run_options.inter_op_thread_pool = _CALLING_THREAD
    # With feeds, the public `make_callable` is `Session.run`, which parses them on every call.
    session._extend_graph()
    return _Function(session, options)
