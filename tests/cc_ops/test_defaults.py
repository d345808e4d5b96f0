"""What a user's graph gets: the stock results but for the order of sums, and no slower layer."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.cc_ops import build
from gradwire.cc_ops.kernel_choice import use_kernels
from gradwire.jobs.spec import JobSpec
from tests.cc_ops import fuzzing
from tests.cc_ops.test_kernel_choice import assert_close, images_and_filter, oracle, run

pytestmark = pytest.mark.skipif(build.onednn_library() is None, reason="this stack has no oneDNN")


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield
    use_kernels("stock")


@pytest.mark.parametrize("family", fuzzing.FAMILIES, ids=lambda family: family.__name__)
def test_zeros_signs_nans_and_infinities_are_the_stock_ones(family):
    fuzzing.check(family, 20 if family is fuzzing.convolutions else 60)


def leaks_into_a_hole():
    """Whether a 3x3 convolution leaves anything but 0 where all of its inputs are 0."""
    images, kernel = images_and_filter()
    random = np.random.RandomState(0)
    feed = {images: random.rand(8, 24, 24, 8), kernel: random.rand(3, 3, 8, 8)}
    feed[images][:, 5:15, 5:15] = 0
    with tf.Session() as session:
        return session.run(tf.nn.conv2d(images, kernel, 1, "SAME"), feed)[:, 6:14, 6:14].any()


@pytest.mark.parametrize(
    "model, kernels, has_winograd",
    [
        ("mine.py", "onednn", False),
        ("mine.py", "winograd", True),
        ("unet", "onednn", True),
        ("unet", "stock", False),
    ],
)
def test_winograd_is_for_the_built_in_networks_or_on_request(model, kernels, has_winograd):
    JobSpec(model, kernels=kernels).chosen_kernels().use()
    assert leaks_into_a_hole() == has_winograd


def test_a_script_gets_no_winograd_unless_it_asks():
    use_kernels()
    assert not leaks_into_a_hole()


@pytest.mark.parametrize(
    "images, kernel, padding",
    [
        ((8, 56, 128, 1), (3, 128, 1, 128), "VALID"),  # TextCNN
        ((2, 1, 1, 2048), (1, 1, 2048, 200), "SAME"),  # A dense layer
        ((8, 1, 400, 64), (1, 31, 64, 16), "SAME"),  # Plain loops in oneDNN
        ((2, 24, 24, 12), (7, 7, 12, 32), "SAME"),
        ((1, 160, 160, 64), (3, 3, 64, 32), "SAME"),  # More than the cache holds
        ((4, 14, 14, 256), (3, 3, 256, 256), "SAME"),  # Patches in several blocks
    ],
)
def test_layers_of_real_networks_match_the_stock_kernels(images, kernel, padding):
    random, inputs = np.random.RandomState(0), images_and_filter()
    output = tf.nn.conv2d(*inputs, 1, padding)
    gradient = tf.cos(tf.cumsum(tf.cumsum(tf.ones_like(output), 2), 3))
    fetches = [output, *tf.gradients(output, inputs, gradient)]
    feeds = [dict(zip(inputs, [random.randn(*images), random.randn(*kernel)]))]
    found = (run(fetches, feeds, name, "fp32", False)[0] for name in ("onednn", "stock"))
    assert_close(*found, 1e-4)


def test_a_dilated_layer_has_gradients_though_tensorflow_has_no_kernel_for_them():
    random = np.random.RandomState(0)
    values = [random.randn(*shape) for shape in ([1, 7, 7, 2], [3, 3, 2, 3], [1, 3, 3, 3])]
    images, kernel, weights = inputs = fuzzing.inputs(3, 4)
    output = tf.nn.conv2d(images, kernel, 1, "VALID", dilations=2)
    fetches = [output, *tf.gradients(output, [images, kernel], weights)]
    (found,), _ = run(fetches, [dict(zip(inputs, values))], is_built_in=False)
    assert_close(found, oracle(*values, dilation=2))
