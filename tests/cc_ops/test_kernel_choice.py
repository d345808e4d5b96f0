"""The faster kernels against TensorFlow's own, and against NumPy in float64."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.cc_ops import build, kernel_choice
from gradwire.cc_ops.kernel_choice import use_kernels
from gradwire.errors import UsageError
from tests.ranks import CHECKOUT

pytestmark = pytest.mark.skipif(build.onednn_library() is None, reason="this stack has no oneDNN")

CONVOLUTIONS = {"Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"}


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield
    use_kernels("stock")


def run(fetches, feeds, kernels="onednn", precision="fp32", is_built_in=True):
    """The values under each feed, in one session, and the label of each type of op that had one.

    As for a built-in network, our kernels take every shape unless told otherwise.
    """
    assert use_kernels(kernels, precision, is_built_in=is_built_in) == kernels
    options, metadata = tf.RunOptions(output_partition_graphs=True), tf.RunMetadata()
    with tf.Session() as session:
        values = [session.run(fetches, feed, options, metadata) for feed in feeds]
    nodes = [node for part in metadata.partition_graphs for node in part.node]
    return values, {node.op: node.attr["_kernel"].s for node in nodes if "_kernel" in node.attr}


def assert_close(found, expected, within=2e-5):
    for one, other in zip(tf.nest.flatten(found), tf.nest.flatten(expected)):
        assert one.shape == other.shape
        np.testing.assert_allclose(one, other, rtol=0, atol=within * np.abs(other).max(initial=0))


def assert_like_stock(fetches, feeds, labelled, within=2e-5):
    expected, labels = run(fetches, feeds, "stock")
    assert not labels
    found, labels = run(fetches, feeds)
    assert set(labels) == labelled
    assert_close(found, expected, within)


def images_and_filter():
    return [tf.placeholder(tf.float32, [None] * 4) for _ in range(2)]


def with_gradients(output, *inputs):
    weights = tf.reshape(tf.cos(tf.cast(tf.range(tf.size(output)), tf.float32)), tf.shape(output))
    return [output, *tf.gradients(output, inputs, weights)]


def random_case(random, images, kernel, sides, channels):
    inputs, outputs = random.choice(channels, 2)
    size = [random.randint(1, 5), *random.randint(5, 30, 2), inputs]
    return {images: random.randn(*size), kernel: random.randn(*sides, inputs, outputs)}


def oracle(images, kernel, weights, dilation=1):
    """A VALID convolution at stride 1, and both gradients of its sum under `weights`."""
    rows, columns = weights.shape[1:3]
    found = [np.zeros(each.shape) for each in (weights, images, kernel)]
    for y, x in np.ndindex(*kernel.shape[:2]):
        patch = np.s_[:, y * dilation :, x * dilation :]
        part = images[patch][:, :rows, :columns]
        found[0] += part @ kernel[y, x]
        found[1][patch][:, :rows, :columns] += weights @ kernel[y, x].T
        found[2][y, x] = np.tensordot(part, weights, ([0, 1, 2], [0, 1, 2]))
    return found


@pytest.mark.parametrize("padding", ["SAME", "VALID", [[0, 0], [2, 0], [1, 3], [0, 0]]], ids=str)
@pytest.mark.parametrize("strides", [(1, 1), (2, 2), (3, 1)], ids=str)
def test_convolutions_of_changing_shapes_match_the_stock_ones(strides, padding):
    random, (images, kernel) = np.random.RandomState(sum(strides)), images_and_filter()
    fetches = with_gradients(tf.nn.conv2d(images, kernel, list(strides), padding), images, kernel)
    feeds = [
        random_case(random, images, kernel, random.randint(1, 6, 2), [1, 3, 8, 17, 32])
        for _ in range(12)
    ]
    # These take Winograd's algorithm at stride 1, with every width of its inner loop.
    feeds += [random_case(random, images, kernel, (3, 3), [8, 16, 24, 42, 72]) for _ in range(20)]
    assert_like_stock(fetches, feeds, CONVOLUTIONS)


@pytest.mark.parametrize("strides", [(2, 2), (1, 2), (4, 4)], ids=str)
def test_a_strided_1x1_filter_on_few_channels_gets_the_right_gradient(strides):
    random, (images, kernel) = np.random.RandomState(0), images_and_filter()
    fetches = with_gradients(tf.nn.conv2d(images, kernel, list(strides), "SAME"), images, kernel)
    feeds = [
        {images: random.randn(8, 32, 32, channels), kernel: random.randn(1, 1, channels, 64)}
        for channels in (1, 3, 7, 12, 16, 19)
    ]
    assert_like_stock(fetches, feeds, CONVOLUTIONS)


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("activation", [tf.identity, tf.nn.relu, tf.nn.relu6, tf.nn.elu])
def test_a_fused_bias_and_activation_match_and_keep_a_nan(activation, channels):
    random = np.random.RandomState(0)
    shapes = [2, 13, 18, channels], [3, 3, channels, 19], [19]
    images, kernel, bias = inputs = [tf.placeholder(tf.float32, shape) for shape in shapes]
    output = -activation(tf.nn.bias_add(tf.nn.conv2d(images, kernel, 1, "SAME"), bias))
    feed = {each: random.randn(*shape) for each, shape in zip(inputs, shapes)}
    assert_like_stock(output, [feed], {"_FusedConv2D"})
    feed[images][1, 5, 5, 0] = np.nan
    (expected,), (found,) = (run(output, [feed], kernels)[0] for kernels in ("stock", "onednn"))
    assert np.isnan(found[np.isnan(expected)]).all() and np.isfinite(found[0]).all()


def bfloat16(values):
    """To the nearest number of 8 significant bits."""
    fractions, exponents = np.frexp(values.astype(np.float32).astype(np.float64))
    return np.ldexp(np.rint(256 * fractions) / 256, exponents)


@pytest.mark.parametrize(("channels", "dilation"), [(16, 1), (5, 1), (8, 2)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_against_float64_on_operands_that_bf16_has_rounded(precision, channels, dilation):
    random, side = np.random.RandomState(1), 20 - 2 * dilation
    shapes = [3, 20, 20, channels], [3, 3, channels, 24], [3, side, side, 24]
    values = [random.randn(*shape) for shape in shapes]
    images, kernel, weights = inputs = [tf.placeholder(tf.float32, shape) for shape in shapes]
    output = tf.nn.conv2d(images, kernel, 1, "VALID", dilations=dilation)
    fetches = [output, *tf.gradients(output, [images, kernel], weights)]
    (found,), labels = run(fetches, [dict(zip(inputs, values))], precision=precision)
    label = b"gradwire_bf16" if precision == "bf16" else b"gradwire"
    assert labels == dict.fromkeys(CONVOLUTIONS, label)
    operands = map(bfloat16, values) if precision == "bf16" else values
    assert_close(found, oracle(*operands, dilation), 1e-5)


def test_empty_batches_give_empty_images_and_a_zero_gradient():
    images, kernel = images_and_filter()
    fetches = with_gradients(tf.nn.conv2d(images, kernel, 1, "SAME"), images, kernel)
    feed = {images: np.ones([0, 8, 8, 8]), kernel: np.ones([3, 3, 8, 16])}
    (found,), _ = run(fetches, [feed])
    assert [each.shape for each in found] == [(0, 8, 8, 16), (0, 8, 8, 8), (3, 3, 8, 16)]
    assert not found[2].any()


@pytest.mark.parametrize(
    ("shape", "cause"),
    [((1, 8, 8, 3), r"differ in depth: \[1,8,8,3\] and \[5,5,4,2\]"), ((1, 2, 2, 4), "negative")],
)
def test_shapes_that_do_not_fit_are_named(shape, cause):
    images, kernel = images_and_filter()
    feed = {images: np.ones(shape), kernel: np.ones([5, 5, 4, 2])}
    with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
        run(tf.nn.conv2d(images, kernel, 1, "VALID"), [feed])


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_pooling_and_relu_match_also_where_values_tie(padding):
    random, images = np.random.RandomState(2), tf.placeholder(tf.float32, [None] * 4)
    fetches = [with_gradients(tf.nn.relu(images), images)]
    for window, strides in itertools.product([(2, 2), (3, 3), (1, 5)], [(1, 1), (2, 2), (3, 2)]):
        for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d):
            fetches.append(with_gradients(pool(images, window, strides, padding), images))
    fetches.append(tf.nn.avg_pool2d(images, (33, 33), 1, "SAME"))
    shapes = [(random.randint(1, 4), *random.randint(5, 20, 2), each) for each in (1, 3, 8, 21)]
    feeds = [{images: random.randint(-2, 3, shape)} for shape in shapes]
    assert_like_stock(fetches, feeds, {"MaxPoolGrad", "AvgPool"}, 1e-6)


def test_broadcasts_give_the_stock_bits_and_the_stock_errors():
    random = np.random.RandomState(3)
    one, other = (tf.placeholder(tf.float32) for _ in range(2))
    counts = tf.placeholder(tf.int32, [None])
    fetches = [one + other, tf.add(other, one), one - other, other - one, one * other]
    fetches.append(tf.tile(other, counts))
    feeds = []
    for _ in range(400):
        whole = random.choice([0, 1, 2, 3, 11], random.randint(5), p=[0.04, *[0.24] * 4]).tolist()
        part = [[*whole[:-1], 1], whole[-1:], [random.choice([1, each]) for each in whole]]
        part = [*part, whole, [], [1] * random.randint(5), [1, *whole]][random.randint(7)]
        tiles = [random.choice([1, 1, 1, 2]) for _ in part[1:]] + [random.randint(6)] * bool(part)
        feeds.append({one: random.randn(*whole), other: random.randn(*part), counts: tiles})
    assert_like_stock(fetches, feeds, set(), 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Incompatible shapes"):
        run(one * other, [{one: np.ones([4, 3]), other: np.ones([2, 1])}])


def test_cutting_and_joining_give_the_stock_bits_along_any_axis():
    random, whole = np.random.RandomState(4), tf.placeholder(tf.float32)
    axis, sizes = tf.placeholder(tf.int32, []), tf.placeholder(tf.int64, [3])
    start, extent = (tf.placeholder(tf.int32, [None]) for _ in range(2))
    parts = tf.split(whole, sizes, axis)
    fetches = [parts, tf.split(whole, 2, axis), tf.concat(parts[::-1], axis)]
    fetches.append(tf.slice(whole, start, extent))
    feeds = []
    for _ in range(300):
        shape = random.choice([0, 1, 2, 5], random.randint(1, 5), p=[0.04, *[0.32] * 3])
        along = random.choice([-1, -1, len(shape) - 1, random.randint(len(shape))])
        shape[along] = length = 2 * random.randint(1, 20)
        first, last = np.sort(random.randint(length + 1, size=2))
        widths = [first, last - first, random.choice([length - last] * 3 + [-1])]
        begin, size = np.zeros_like(shape), shape.copy()
        begin[along], size[along] = first, random.choice([last - first] * 3 + [-1])
        feeds.append(
            {whole: random.randn(*shape), axis: along, sizes: widths, start: begin, extent: size}
        )
    assert_like_stock(fetches, feeds, set(), 0)


def test_reductions_match_at_every_width_and_around_a_nan():
    random, values = np.random.RandomState(5), tf.placeholder(tf.float32)
    cases = itertools.product([tf.reduce_sum, tf.reduce_mean, tf.reduce_max], [-1, 0, [0, -1]])
    fetches = [reduce(values, axes, keeps) for reduce, axes in cases for keeps in (False, True)]
    shapes = [(*random.randint(1, 6, random.randint(1, 4)), width) for width in range(1, 70)]
    feeds = [{values: 3 + random.randn(*shape)} for shape in shapes]
    assert_like_stock(fetches, feeds, set(), 1e-6)
    fetches = [tf.reduce_max(values, 1), tf.reduce_sum(values, 1)]
    feeds = [
        {values: np.where(np.eye(width + 1, width), np.nan, others)}
        for width in (3, 8, 21, 64)
        for others in (-2, -np.inf, np.nan)
    ]
    np.testing.assert_equal(*(run(fetches, feeds, kernels)[0] for kernels in ("stock", "onednn")))


@pytest.mark.parametrize("is_resource, is_read", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("rule", ["Adam", "RMSProp"])
def test_an_update_gives_the_stock_bits_and_spares_an_earlier_reading(rule, is_resource, is_read):
    random = np.random.RandomState(7)
    # On several threads, stock Adam rounds a large tensor by its shares, unless 8 divides its size.
    shapes = [(), (0,), (7,), (8,), (3, 7), (3, 3, 5, 8), (300, 304)]
    weights = [
        tf.Variable(random.randn(*one), dtype="float32", use_resource=is_resource) for one in shapes
    ]
    gradients = [tf.placeholder(tf.float32, shape) for shape in shapes]
    before = [each.read_value() for each in weights] * is_read
    with tf.control_dependencies(before):
        centred = tf.train.RMSPropOptimizer(0.01, 0.9, 0.8, centered=True)
        optimizer = tf.train.AdamOptimizer(0.01) if rule == "Adam" else centred
        step = optimizer.apply_gradients(zip(gradients, weights))
    feeds = [{each: random.randn(*each.shape) for each in gradients} for _ in range(5)]
    options, metadata, found = tf.RunOptions(output_partition_graphs=True), tf.RunMetadata(), []
    for kernels in ("stock", "onednn"):
        use_kernels(kernels)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            seen = [session.run([before, step], feed, options, metadata) for feed in feeds]
            found.append([seen, session.run(tf.global_variables())])
    np.testing.assert_equal(*found)
    updates = [node for node in metadata.partition_graphs[0].node if rule in node.op]
    assert updates and all(node.attr["_kernel"].s == b"gradwire" for node in updates)


def test_an_embedding_s_update_gives_the_stock_bits_and_spares_what_was_read():
    random = np.random.RandomState(8)
    table = tf.Variable(random.randn(50, 12), dtype="float32", use_resource=True)
    ids = tf.placeholder(tf.int64, [None])
    rows, before = tf.gather(table, ids), table.read_value()
    with tf.control_dependencies([before]):
        gradient = tf.unsorted_segment_sum(rows, ids, 50)
        step = tf.train.AdamOptimizer(0.1).apply_gradients([(gradient, table)])
    feeds, found = [{ids: random.randint(50, size=200)} for _ in range(4)], []
    for kernels in ("stock", "onednn"):
        use_kernels(kernels)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            found.append([session.run([rows, before, step], feed) for feed in feeds])
            with pytest.raises(tf.errors.InvalidArgumentError, match="50 is out of range"):
                session.run(gradient, {rows: np.ones([2, 12]), ids: [0, 50]})
    np.testing.assert_equal(*found)


def test_centred_rmsprop_loses_no_update_to_other_threads():
    weights, *slots = (tf.Variable(tf.zeros([20000]), use_resource=True) for _ in range(4))
    # With this decay and epsilon, a step adds the gradient's negative exactly.
    step = tf.raw_ops.ResourceApplyCenteredRMSProp(
        **dict(zip(["var", "mg", "ms", "mom"], (each.handle for each in (weights, *slots)))),
        **{"lr": 1.0, "rho": 1.0, "momentum": 0.0, "epsilon": 1.0, "grad": -tf.ones([20000])},
    )
    others = weights.assign_add(tf.zeros([20000]), read_value=False), slots[2].initializer
    use_kernels()
    with tf.Session() as session, ThreadPoolExecutor(4) as pool:
        session.run(tf.global_variables_initializer())
        list(pool.map(session.run, [step, others, step] * 1000))
        np.testing.assert_allclose(session.run(weights), 2000, atol=0.1)


def test_other_types_stay_with_the_stock_kernels():
    images, kernel = (tf.placeholder(tf.float64, [None] * 4) for _ in range(2))
    feed = {images: np.ones([1, 4, 4, 2]), kernel: np.ones([3, 3, 2, 2])}
    assert_like_stock(tf.nn.conv2d(images, kernel, 1, "SAME"), [feed], set())


ON_THREADS = """
import sys, numpy as np, tensorflow.compat.v1 as tf
from gradwire.cc_ops.kernel_choice import use_kernels
from tests.cc_ops.test_kernel_choice import oracle, assert_close
use_kernels(is_built_in=True)
random = np.random.RandomState(0)
images, kernel, weights = inputs = [tf.placeholder(tf.float32, [None] * 4) for _ in range(3)]
output = tf.nn.conv2d(images, kernel, 1, "VALID")
fetches = [output, *tf.gradients(output, [images, kernel], weights)]
layers = [(5, 66, 16, 3, 24), (1, 14, 72, 3, 24), (4, 30, 20, 5, 24), (3, 9, 1, 1, 24)]
# Large filters on few pixels are transformed in slices, or their products are transposed.
layers += [(2, 10, 112, 3, 128), (2, 10, 56, 3, 264), (2, 6, 136, 3, 250), (3, 4, 520, 1, 513)]
# With AVX2, factors of these widths are copied block by block.
layers += [(1, 33, 300, 1, 512), (1, 17, 1280, 1, 300), (1, 6, 256, 1, 410), (4, 18, 12, 5, 256)]
with tf.Session(config=tf.ConfigProto(intra_op_parallelism_threads=int(sys.argv[1]))) as session:
    for batch, side, channels, taps, outputs in layers:
        shapes = [batch, side, side, channels], [taps, taps, channels, outputs]
        shapes += ([batch, *[side + 1 - taps] * 2, outputs],)
        values = [random.randn(*each) for each in shapes]
        first, *others = (session.run(fetches, dict(zip(inputs, values))) for _ in range(5))
        assert_close(first, oracle(*values))
        np.testing.assert_equal(others, [first] * 4)
"""


@pytest.mark.parametrize("threads", "13")
def test_any_number_of_threads_is_right_and_repeats_exactly(threads):
    # The first session of a process fixes the number of threads.
    subprocess.run(
        [sys.executable, "-c", ON_THREADS, threads], cwd=CHECKOUT, check=True, timeout=120
    )


def test_a_graph_that_has_run_holds_no_label():
    images, kernel = images_and_filter()
    feed = {images: np.ones([1, 4, 4, 2]), kernel: np.ones([3, 3, 2, 2])}
    assert run(tf.nn.conv2d(images, kernel, 1, "SAME"), [feed])[1]
    assert b"gradwire" not in tf.train.export_meta_graph().SerializeToString()


def test_without_onednn_the_stock_kernels_run_and_the_reason_is_given(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    kernel_choice._library.cache_clear()
    try:
        assert use_kernels() == "stock"
        assert "stock, because oneDNN comes only with" in kernel_choice.describe_kernels()
        slower, bf16 = kernel_choice.caveats("onednn", "bf16")
        assert "slower kernels" in slower and "saves no time" in bf16
    finally:
        kernel_choice._library.cache_clear()


@pytest.mark.parametrize("arguments", [("mkl",), ("onednn", "fp16")])
def test_unknown_names_are_refused(arguments):
    with pytest.raises(UsageError, match=arguments[-1]):
        use_kernels(*arguments)


def test_batch_normalisation_and_its_gradients_match_stock():
    random = np.random.RandomState(0)
    images, scale, offset = (tf.placeholder(tf.float32, [None] * axes) for axes in (4, 1, 1))
    normalised, *seen = tf.nn.fused_batch_norm(images, scale, offset)
    feeds = []
    for size in [(2, 1, 2, 1), (3, 40, 37, 16), *random.randint(2, 24, (12, 4))]:
        values = 3 + random.randn(*size) * random.uniform(0.5, 2, size[-1])
        feeds.append(
            {images: values, scale: random.randn(size[-1]), offset: random.randn(size[-1])}
        )
    fetches = [seen, with_gradients(normalised, images, scale, offset)]
    labelled = {"FusedBatchNormV3", "FusedBatchNormGradV3"}
    expected, found = (run(fetches, feeds, kernels) for kernels in ("stock", "onednn"))
    assert labelled <= set(found[1])
    assert_close(found[0], expected[0], within=2e-4)  # Stock sums thousands of terms in float.
    blank = {images: np.zeros((0, 4, 4, 2)), scale: [1, 1], offset: [0, 0]}
    stock, ours = (run(fetches, [blank], kernels)[0] for kernels in ("stock", "onednn"))
    np.testing.assert_equal(ours, stock)
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not match the channels"):
        run(fetches, [{**feeds[1], scale: [1.0]}])
