"""Most of a small job's time goes into building and optimising its graph. These save some of it."""

import contextlib
from unittest import mock

import tensorflow.compat.v1 as tf
from tensorflow.python.client.session import BaseSession

from gradwire.estimators.unet import encoder  # noqa: F401
from gradwire.models import resnet_unet, unet

# A decorator. The U-Net gets one level in place of four, and about 10,000 weights.
small_unet = mock.patch.dict(
    unet.VARIANTS, tinyUNet=unet.Widths(down=[8], up=[(24, 16, 8)], output=8)
)

# A decorator. One stage in place of three. `encoder` is imported first, since it copies the names.
shallow_resnet = mock.patch.object(resnet_unet, "STAGES", resnet_unet.STAGES[:1])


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
