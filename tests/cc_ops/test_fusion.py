"""Fused clusters against the stock kernels: their values, their errors and their control flow."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.cc_ops import build
from gradwire.cc_ops.kernel_choice import use_kernels
from tests.cc_ops import fuzzing

pytestmark = pytest.mark.skipif(build.onednn_library() is None, reason="this stack has no oneDNN")

FUSED = "_GradwireFused"
SPECIAL = [0.0, -0.0, 1, -1, 2, 3, 6, 0.5, 1e-30, -1e-30, 3e38, -3e38, 88, -88, 89, -104]
SPECIAL += [np.inf, -np.inf, np.nan]
DENORMAL = [1e-40, -1e-40]


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield
    use_kernels("stock")


def both(fetches, feeds):
    """The values under each feed, fused and stock, and the types of the ops that ran when fused."""
    options, metadata = (
        tf.RunOptions(output_partition_graphs=True, timeout_in_ms=20_000),
        tf.RunMetadata(),
    )
    found = {}
    for kernels in ("stock", "onednn"):
        use_kernels(kernels)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            found[kernels] = [session.run(fetches, feed, options, metadata) for feed in feeds]
    types = [node.op for node in metadata.partition_graphs[0].node]
    return found["onednn"], found["stock"], types


def assert_same_bits(found, expected, name):
    differs = (found != expected) | (np.signbit(found) != np.signbit(expected))
    differs &= ~(np.isnan(found) & np.isnan(expected))
    assert not differs.any(), (name, np.argwhere(differs)[:3], found[differs], expected[differs])


def all_over_float32(count):
    random = np.random.RandomState(count)
    return np.float32(random.randn(count) * 10 ** random.uniform(-9, 2.2, count))


def raw(name, *inputs):
    arguments = tf.get_default_graph()._get_op_def(name).input_arg
    return getattr(tf.raw_ops, name)(**{each.name: to for each, to in zip(arguments, inputs)})


def test_functions_of_one_tensor_give_the_stock_bits():
    names = "Abs Erf Exp Floor IsFinite IsNan LeakyRelu Log Log1p Neg Reciprocal Relu Relu6 Rsqrt "
    names += "Sigmoid Sign Sqrt Square Tanh"
    x = tf.placeholder(tf.float32)
    feeds = [{x: each} for each in (SPECIAL * 8, DENORMAL * 8, all_over_float32(100_003), *SPECIAL)]
    found, expected, types = both({name: raw(name, x) for name in names.split()}, feeds)
    assert set(types) == {"_Arg", "_Retval", FUSED}
    for ours, stock in zip(found, expected):
        for name in ours:
            assert_same_bits(np.ravel(ours[name]), np.ravel(stock[name]), name)


def test_functions_of_two_tensors_give_the_stock_bits():
    names = "Add Sub Mul RealDiv DivNoNan Maximum Minimum SquaredDifference Equal NotEqual Less "
    names += "LessEqual Greater GreaterEqual ReluGrad Relu6Grad LeakyReluGrad EluGrad TanhGrad "
    names += "SigmoidGrad SqrtGrad RsqrtGrad SoftplusGrad"
    x, y = fuzzing.inputs(2)
    pairs = np.meshgrid(SPECIAL * 8, SPECIAL), all_over_float32(20_000).reshape(2, -1)
    fetches = {name: raw(name, x, y) for name in names.split()}
    found, expected, types = both(fetches, [dict(zip([x, y], pair)) for pair in pairs])
    assert set(types) == {"_Arg", "_Retval", FUSED}
    for ours, stock in zip(found, expected):
        for name in ours:
            assert_same_bits(ours[name], stock[name], name)


@pytest.mark.parametrize(
    "function, least_unit",
    [(tf.nn.elu, 2.0**-24), (tf.nn.softplus, 2.0**-23), (lambda x: x**3, 0), (lambda x: x**x, 0)],
)
def test_the_others_keep_their_zeros_and_signs_and_are_within_two_units(function, least_unit):
    """ELU and softplus round a sum with 1, as the stock kernels do."""
    x, edges = tf.placeholder(tf.float32), [-(2.0**-25), -87.3365, 13.9424, -13.9424]
    near = np.outer(edges, 1 + np.arange(-3000, 3000) * 2.0**-24).ravel()
    values = np.concatenate([SPECIAL, near, all_over_float32(300_000)])
    (found,), (expected,), _ = both(function(x), [{x: values}])
    is_plain = np.isfinite(expected) & (expected != 0)
    assert_same_bits(found[~is_plain], expected[~is_plain], "zeros, NaNs and infinities")
    found, expected = found[is_plain], expected[is_plain]
    assert (np.sign(found) == np.sign(expected)).all()
    assert (np.abs(found - expected) <= 2 * np.maximum(np.spacing(abs(expected)), least_unit)).all()


@pytest.mark.parametrize("seeds", [range(12), range(12, 24)], ids=str)
def test_random_graphs_and_their_gradients(seeds):
    for seed in seeds:
        fuzzing.check_graph(seed)


def test_a_normalised_gelu_is_one_op_with_its_gradients_whatever_the_shapes():
    x, gain = fuzzing.inputs(2)
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    z = centred * tf.rsqrt(tf.reduce_mean(centred**2, -1, keepdims=True) + 1e-5) * gain
    y = tf.nn.softmax(0.5 * z * (1 + tf.tanh(0.8 * (z + 0.04 * z**3))))
    random = np.random.RandomState(0)
    shapes = [(3, 5), (2, 300, 64), (0, 4), (2, 9001), *((count, 7) for count in range(1, 40))]
    feeds = [{x: random.randn(*shape), gain: random.randn(shape[-1])} for shape in shapes]
    found, expected, types = both([y, *tf.gradients(y * y, [x, gain])], feeds)
    assert [each for each in types if each not in ("_Arg", "_Retval")] == [FUSED]
    for one, other in zip(tf.nest.flatten(found), tf.nest.flatten(expected)):
        np.testing.assert_allclose(one, other, 1e-3, 1e-5)


def test_an_op_that_meets_more_shapes_than_it_can_keep_programs_for_stays_right():
    y = x = tf.placeholder(tf.float32)
    for _ in range(200):
        y = tf.abs(y - x) + 2 * x
    assert both(y, [{x: 1}])[2].count(FUSED) == 1
    with tf.Session() as session:
        for size in [*range(1200), *range(0, 1200, 50)]:
            assert np.array_equal(session.run(y, {x: np.arange(size)}), 201 * np.arange(size))


def test_a_long_sum_loses_no_more_than_the_stock_one():
    x = tf.placeholder(tf.float32)
    feeds = [
        {x: np.full(shape, 0.1, np.float32)} for shape in ([4_000_000], [1_000_003], [99_991, 3])
    ]
    for feed, *sums in zip(feeds, *both(tf.reduce_sum(x, 0), feeds)[:2]):
        ours, stock = (np.abs(each / np.float64(feed[x]).sum(0) - 1).max() for each in sums)
        assert ours <= max(stock, 1e-5)


def test_a_branch_that_is_not_taken_stops_nothing_outside_it():
    x, is_on = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.bool, [])
    outside = tf.tanh(x) * 2

    def inner():
        return tf.cond(x[0] > 0, lambda: outside * x + 1, lambda: tf.exp(outside) - x)

    y = tf.cond(is_on, inner, lambda: outside - 3) * outside
    _, if_on = tf.raw_ops.Switch(data=x, pred=is_on)
    mixed, _ = tf.raw_ops.Merge(
        inputs=[if_on * outside + 1, tf.raw_ops.Switch(data=outside, pred=is_on)[0]]
    )
    feeds = [{x: [first, 2], is_on: on} for first in (-1, 1) for on in (False, True)]
    found, expected, types = both([outside + 1, y, mixed * x, tf.gradients(y, x)[0]], feeds)
    assert FUSED in types and "Mul" not in types
    np.testing.assert_allclose(found, expected, 1e-6)


def test_a_recurrent_cell_is_fused_inside_its_loop():
    tf.set_random_seed(0)
    x = tf.placeholder(tf.float32, [None, None, 3])
    lengths = tf.range(tf.shape(x)[0]) + 1
    y, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(8), x, lengths, dtype=tf.float32)
    fetches = [y, *tf.gradients(y * y, [x, *tf.trainable_variables()])]
    feeds = [{x: np.random.RandomState(0).randn(size, 6, 3)} for size in (4, 2)]
    found, expected, types = both(fetches, feeds)
    assert not {"Sigmoid", "Tanh", "TanhGrad"} & set(types)
    for one, other in zip(tf.nest.flatten(found), tf.nest.flatten(expected)):
        np.testing.assert_allclose(one, other, 1e-4, 1e-6)


def test_what_fills_a_queue_does_not_wait_for_that_queue():
    x, queue = tf.placeholder(tf.float32), tf.FIFOQueue(1, tf.float32)
    doubled = 2 * x
    (found,), _, _ = both([queue.enqueue(doubled + 1), doubled * queue.dequeue()], [{x: 3}])
    assert found[1] == 42


def test_a_partial_run_gives_a_result_before_the_later_feeds():
    x, y = fuzzing.inputs(2)
    early = tf.tanh(x) + 1
    late = early * y
    use_kernels()
    with tf.Session() as session:
        handle = session.partial_run_setup([early, late], [x, y])
        assert session.partial_run(handle, early, {x: 0}) == 1
        assert session.partial_run(handle, late, {y: 5}) == 5


@pytest.mark.parametrize("is_resource", [False, True])
def test_no_variable_feed_or_constant_is_written_over(is_resource):
    values = np.arange(5000, dtype=np.float32)
    x, weights = tf.placeholder(tf.float32), tf.Variable(values, use_resource=is_resource)
    results = [tf.nn.relu(each - 9) for each in (x, weights, tf.constant(values) * tf.sign(x))]
    feed = {x: values.copy()}
    found, expected, _ = both(results, [feed] * 3)
    np.testing.assert_equal([found, feed[x]], [expected, values])


def test_a_copy_of_a_reference_variable_does_not_show_a_later_assignment():
    row, rows, one = (tf.Variable(tf.ones(shape)) for shape in ([1, 64], [2, 3], []))
    nothing = tf.placeholder(tf.float32)
    copies = [tf.slice(row, [0, 0], [1, 32]), tf.slice(rows, [0, 0], [1, 3]), tf.fill([1], one)]
    copies += [*tf.split(row, 2, 1), tf.split(row, [64, 0], 1)[0], tf.concat([row, nothing], 1)]
    copies.append(tf.broadcast_to(row, [1, 1, 64]))
    with tf.control_dependencies(copies):
        changes = [each.assign_add(tf.ones_like(each)) for each in (row, rows, one)]
    found, expected, types = both([copies, changes], [{nothing: np.zeros([1, 0])}])
    assert FUSED in types and all((copy == 1).all() for copy in found[0][0])
    np.testing.assert_equal(found, expected)


def test_a_hand_written_optimizer_is_cut_into_ops_of_a_few_variables():
    rate, weights = tf.placeholder(tf.float32), [tf.Variable([n, 1.0]) for n in range(20)]
    shared = tf.sqrt(rate)
    steps = [each.assign(each - shared * tf.square(each)) for each in weights]
    found, expected, types = both(steps, [{rate: 0.25}] * 2)
    np.testing.assert_equal(found, expected)
    assert types.count(FUSED) == 3


def test_a_narrow_transpose_and_one_condition_for_all_give_the_stock_values():
    x, condition = tf.placeholder(tf.float32), tf.placeholder(tf.bool)
    turned = tf.transpose(x, [0, 2, 1, 3])
    feeds = [
        {x: all_over_float32(np.prod(shape)).reshape(shape), condition: is_first}
        for shape in ([3, 5, 16, 1], [1, 700, 24, 1], [2, 8, 7, 1], [2, 0, 8, 1])
        for is_first in (False, True)
    ]
    found, expected, types = both([turned, tf.where(condition, turned, -turned)], feeds)
    assert FUSED in types
    np.testing.assert_equal(found, expected)


def test_a_control_dependency_still_orders_a_check_and_an_update():
    x, count = tf.placeholder(tf.float32, []), tf.Variable(0.0)
    with tf.control_dependencies([tf.Assert(x > 0, ["not positive"])]):
        doubled = 2 * x
    with tf.control_dependencies([doubled + 1]):
        counted = count.assign_add(1)
    use_kernels()
    with tf.Session() as session:
        session.run(count.initializer)
        with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
            session.run(counted, {x: -1})
        assert session.run(counted, {x: 1}) == 1


@pytest.mark.parametrize(
    "misfit",
    [
        lambda x: x * tf.reshape(x, [3, 4]),
        lambda x: tf.reshape(x, [5, -1]),
        lambda x: tf.reshape(x, -tf.shape(x)),
        lambda x: tf.split(x, 4, 1)[0],
        lambda x: tf.split(x, [2, 3], 1)[0],
        lambda x: tf.slice(x, [0, 4], [2, 3]),
        lambda x: tf.slice(x, [0, -1], [2, 3]),
        lambda x: tf.concat([x, x[:1]], 1),
        lambda x: tf.where(x[:1] > 0, x, x),
        lambda x: tf.reduce_sum(x, 2),
        lambda x: tf.squeeze(x, 1),
        lambda x: tf.tile(x, [2]),
        lambda x: tf.transpose(x, [1, 0, 2]),
        lambda x: tf.nn.bias_add(x, x[0, :1]),
        lambda x: tf.add_n([x, x[:1]]),
        lambda x: tf.matmul(x, x),
        lambda x: tf.raw_ops.EluGrad(gradients=x, outputs=x[:1]),
    ],
)
def test_a_misfit_gets_the_stock_error_at_its_own_op(misfit):
    values, errors = tf.placeholder(tf.float32), []
    result = tf.tanh(misfit(tf.exp(values)))
    for kernels in ("stock", "onednn"):
        use_kernels(kernels)
        with tf.Session() as session, pytest.raises(tf.errors.InvalidArgumentError) as error:
            session.run(result, {values: np.ones([2, 6])})
        errors.append((error.value.message.splitlines()[0], error.value.op))
    assert errors[0] == errors[1]
