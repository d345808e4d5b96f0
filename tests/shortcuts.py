"""Most of a small job's time goes into building and optimising its graph. These save some of it."""

import contextlib
from unittest import mock

import tensorflow.compat.v1 as tf
from tensorflow.python.autograph.pyct import inspect_utils
from tensorflow.python.client.session import BaseSession
from tensorflow.python.framework.traceable_stack import TraceableObject
from tensorflow.python.ops import variables
from tensorflow.python.training import training_util
from tensorflow.python.util import deprecation, tf_stack

from gradwire.checkpoints import checkpointer
from gradwire.estimators.unet import encoder  # noqa: F401
from gradwire.models import resnet_unet, unet

# A decorator. The U-Net gets one level in place of four, and about 10,000 weights.
small_unet = mock.patch.dict(
    unet.VARIANTS, tinyUNet=unet.Widths(down=[8], up=[(24, 16, 8)], output=8)
)

# A decorator. One stage in place of three. `encoder` is imported first, since it copies the names.
shallow_resnet = mock.patch.object(resnet_unet, "STAGES", resnet_unet.STAGES[:1])


def uninitialized_variables(var_list=None, name=None):
    """As `tf.report_uninitialized_variables`, which takes some 40 more ops."""
    if var_list is None:
        var_list = tf.global_variables() + tf.local_variables()
    if not var_list:
        return tf.constant([], tf.string)
    are_ready = tf.stack([tf.is_variable_initialized(each) for each in var_list])
    with tf.device("/cpu:0"):
        return tf.gather_nd([each.op.name for each in var_list], tf.where(~are_ready))


whole_stacks = mock.patch.object(tf_stack, "extract_stack", tf_stack.extract_stack)
"""For a test of a message that names the line at which an op was built."""


@contextlib.contextmanager
def quick_graphs():
    """Spares TensorFlow work that only its messages need. Real launches go without this."""
    extract_stack = tf_stack.extract_stack

    def innermost_frames(limit=-1):
        return extract_stack(max(limit, 2) + 1)

    with contextlib.ExitStack() as stack:
        stack.enter_context(deprecation.silence())
        for module, name, stand_in in [
            (tf_stack, "extract_stack", innermost_frames),
            (TraceableObject, "set_filename_and_line_from_caller", lambda *_, **__: 0),
            # Estimators and monitored sessions write the whole graph as text.
            (training_util, "write_graph", lambda *_, **__: None),
            # For each function that it converts, AutoGraph would look into every module.
            (inspect_utils, "_fix_linecache_record", lambda function: None),
            (variables, "report_uninitialized_variables", uninitialized_variables),
            # The next case would have the system clear all those pages again.
            (checkpointer, "release_freed_memory", lambda: None),
        ]:
            stack.enter_context(mock.patch.object(module, name, stand_in))
        yield


@contextlib.contextmanager
def unoptimized_sessions():
    """What `@pytest.mark.unoptimized` does: sessions run their graphs as they were built.

    Not for tests of the exchange, the optimizers or the kernels, which a rewrite could break.
    """
    make_session = BaseSession.__init__

    def without_rewrites(session, target="", graph=None, config=None):
        config = tf.ConfigProto.FromString(config.SerializeToString() if config else b"")
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
        make_session(session, target, graph, config)

    with mock.patch.object(BaseSession, "__init__", without_rewrites):
        yield
