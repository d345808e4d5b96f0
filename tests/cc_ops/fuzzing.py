"""Each faster kernel beside the stock one, on seeded random shapes and awkward values.

The values are small whole numbers, among zeros and a few NaNs and infinities. Their sums are exact
in any order, so the default kernels must give the stock results.
"""

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.cc_ops.kernel_choice import use_kernels
from tests.cc_ops.random_graphs import RandomGraph


def awkward(random, shape):
    values = random.randint(-3, 4, shape) * (random.rand(*shape) < random.choice([0.02, 0.5, 1]))
    values = values.astype(np.float32)
    for _ in range(random.choice([0, 0, 1, 3]) if values.size else 0):
        values.flat[random.randint(values.size)] = random.choice([np.nan, np.inf, -np.inf])
    return values


def whole(random, shape):
    return np.float32(random.randint(-2, 3, shape))


def image_shape(random, least=1):
    return [random.randint(1, 4), *random.randint(least, 24, 2), random.choice([1, 2, 7, 16, 35])]


def any_shape(random):
    return [
        *random.choice([0, 1, 2, 5, 9], random.randint(4), p=[0.04, *[0.24] * 4]),
        width(random),
    ]


def width(random):
    return random.choice([1, 2, 3, 4, 7, 8, 9, 16, 31, 64, 70])


def inputs(count, axes=None):
    return [tf.placeholder(tf.float32, axes and [None] * axes) for _ in range(count)]


def convolutions():
    images, kernel, gradient = inputs(3, 4)
    (bias,) = inputs(1, 1)
    fetches = []
    for activation in (tf.identity, tf.nn.relu, tf.nn.relu6):
        # Equal nodes would be merged, and then not fused.
        turned = tf.roll(kernel, len(fetches), 3)
        fetches.append(-activation(tf.nn.bias_add(tf.nn.conv2d(images, turned, 1, "SAME"), bias)))
    output = tf.nn.conv2d(images, kernel, 1, "SAME")
    of_images, of_kernel = tf.gradients(output, [images, kernel], gradient)
    # The stock kernel multiplies its padding too, and makes a NaN of that times an infinity.
    fetches += [
        output,
        of_images,
        tf.cond(tf.is_finite(tf.reduce_sum(gradient)), lambda: of_kernel, lambda: kernel),
    ]

    def feed(random):
        shape = image_shape(random, 12)
        shape[3], outputs = random.choice([3, 8, 16, 32, 40, 64], 2)
        sides = random.choice([1, 2, 3, 3, 3, 5]), random.choice([1, 3, 3, 3])
        return {
            images: awkward(random, shape),
            kernel: whole(random, [*sides, shape[3], outputs]),
            gradient: awkward(random, [*shape[:3], outputs]),
            bias: whole(random, outputs),
        }

    return fetches, feed


def pooling():
    (images,) = inputs(1, 4)
    fetches = []
    for window, strides in [((2, 2), 2), ((3, 3), 1), ((1, 5), [3, 2]), ((5, 2), 1)]:
        for padding in ("SAME", "VALID"):
            pooled = tf.nn.max_pool2d(images, window, strides, padding)
            fetches += tf.gradients(pooled, images, tf.ones_like(pooled))
            fetches.append(tf.nn.avg_pool2d(images, window, 1, padding))
    fetches.append(tf.nn.avg_pool2d(images, 31, 1, "SAME"))
    return fetches, lambda random: {images: awkward(random, image_shape(random, 5))}


def elements():
    one, other, part = inputs(3)
    fetches = [one + part, tf.add(part, one), one - part, part - one, one * part]
    fetches += [
        tf.where(one > 0, other, one),
        tf.nn.l2_loss(one),
        tf.broadcast_to(part, tf.shape(one)),
    ]
    fetches.append(tf.raw_ops.ReluGrad(gradients=one, features=other))
    fetches.append(tf.raw_ops.EluGrad(gradients=one, outputs=other))

    def feed(random):
        shape = any_shape(random)
        smaller = [shape, shape[-1:], [*shape[:-1], 1], [1]][random.randint(4)]
        shapes = {one: shape, other: shape, part: smaller}
        return {tensor: awkward(random, each) for tensor, each in shapes.items()}

    return fetches, feed


def last_axis():
    one, other = inputs(2)
    joined, shape = tf.concat([one, other, one, other], -1), tf.shape(one)
    widths = [shape[-1], tf.shape(other)[-1]]
    sums = tf.reduce_sum(one, -1, keepdims=True)
    fetches = [joined, sums, tf.reduce_mean(one, -1), tf.reduce_max(one, -1)]
    fetches += [*tf.split(joined, 2, -1), *tf.split(joined, widths * 2, -1)]
    fetches += tf.gradients(joined, other, joined)
    fetches += [-each for each in tf.split(one, [shape[0] // 2, -1])] + [one + 1]
    fetches.append(tf.slice(joined, tf.concat([0 * shape[:-1], widths[1:]], 0), shape))
    ids = tf.range(shape[0]) % 4 - 1
    fetches += [tf.unsorted_segment_sum(one, each, 5) for each in (ids, tf.to_int64(ids))]
    fetches.append(tf.tile(sums, tf.concat([tf.ones_like(shape[:-1]), widths[1:]], 0)))

    def feed(random):
        shape = any_shape(random)
        return {one: awkward(random, shape), other: awkward(random, [*shape[:-1], width(random)])}

    return fetches, feed


def normalisation():
    images, gradient = inputs(2, 4)
    scale, offset = inputs(2, 1)
    normalised, *moments = tf.nn.fused_batch_norm(images, scale, offset)
    fetches = [normalised, *moments, *tf.gradients(normalised, [images, scale, offset], gradient)]

    def feed(random):
        shape = image_shape(random)
        values = {images: awkward(random, shape), gradient: whole(random, shape)}
        return {**values, scale: whole(random, shape[3]), offset: whole(random, shape[3])}

    return fetches, feed


def updates():
    (gradient,) = inputs(1)
    variables = [tf.Variable(gradient, validate_shape=False, use_resource=True) for _ in range(4)]
    with tf.control_dependencies([each.assign(tf.abs(gradient) / 4) for each in variables]):
        handles = dict(zip(["var", "mg", "ms", "mom"], (each.handle for each in variables)))
        settings = {"lr": 0.1, "rho": 0.9, "momentum": 0.5, "epsilon": 1e-3}
        step = tf.raw_ops.ResourceApplyCenteredRMSProp(grad=gradient, **handles, **settings)
    with tf.control_dependencies([step]):
        weight, mean, square, _ = handles.values()
        settings = {"beta1_power": 0.8, "beta2_power": 0.9, "lr": 0.1, "beta1": 0.9, "beta2": 0.99}
        step = tf.raw_ops.ResourceApplyAdam(
            var=weight, m=mean, v=square, epsilon=1e-3, grad=gradient, **settings
        )
    with tf.control_dependencies([step]):
        fetches = [each.read_value() for each in variables]
    return fetches, lambda random: {gradient: awkward(random, any_shape(random))}


def products():
    (left, right, turned), (bias,), (stack, others) = inputs(3, 2), inputs(1, 1), inputs(2, 3)
    product = tf.matmul(left, right)
    fetches = [product, tf.nn.relu6(tf.nn.bias_add(tf.matmul(left, turned, False, True), bias))]
    fetches += [-tf.nn.bias_add(tf.matmul(right, left, True, True), tf.reduce_sum(left, 1))]
    fetches += [tf.matmul(left, left, transpose_a=True), tf.matmul(stack, others, adjoint_b=True)]
    fetches.append(tf.matmul(stack, stack[:1], adjoint_a=True))

    def feed(random):
        (rows, depth, columns), count = (width(random) for _ in range(3)), random.randint(4)
        if random.rand() < 0.1:  # A small batch and large weights.
            depth, columns, count = *random.randint(512, 600, 2), 1
        elif random.rand() < 0.1:  # Factors that are copied, in one block or in several.
            (rows, depth, columns), count = random.permutation([256, 300, 512]), 1
        values = {left: awkward(random, [rows, depth]), right: whole(random, [depth, columns])}
        values.update({turned: whole(random, [columns, depth]), bias: whole(random, columns)})
        values[stack] = whole(random, [count, rows, depth])
        return {**values, others: awkward(random, [count, columns, depth])}

    return fetches, feed


def slices():
    (whole_of,), ends = inputs(1, 4), tf.placeholder(tf.int32, [4])
    a, b, c, d = tf.unstack(ends)
    parts = [whole_of[:, a:b], whole_of[a:, :, b:c, :d], whole_of[..., None, a:], whole_of[-1, b:]]
    parts += [whole_of[:, 0, None, c:], whole_of[:, :, ::2], whole_of[:, b::-1], whole_of[:, :]]
    fetches = [tf.gradients(part, whole_of, part)[0] for part in parts]

    def feed(random):
        shape = [*random.randint(1, 6, 3), width(random)]
        return {whole_of: awkward(random, shape), ends: random.randint(-4, 6, 4)}

    return fetches, feed


def draws():
    shape, seeds = tf.placeholder(tf.int32, [None]), tf.placeholder(tf.int64, [2])
    fetches = [tf.random.uniform(shape, seed=3), tf.nn.dropout(tf.ones(shape), rate=0.5, seed=4)]
    fetches += [tf.random.stateless_uniform(shape, each) for each in (seeds, tf.to_int32(seeds))]

    def feed(random):
        return {shape: any_shape(random), seeds: random.randint(-(2**62), 2**62, 2)}

    return fetches, feed


FAMILIES = [convolutions, pooling, elements, last_axis, normalisation, updates, products]
FAMILIES += [slices, draws]


def results(family, kernels, cases, is_built_in=False):
    use_kernels(kernels, is_built_in=is_built_in)
    with tf.Graph().as_default(), tf.Session() as session:
        fetches, feed = family()
        return [session.run(fetches, feed(np.random.RandomState(seed))) for seed in range(cases)]


def check(family, cases):
    # Batch normalisation divides and takes roots. Stock Adam's roots vary with its threads' shares.
    within = {normalisation: 2e-3, updates: 1e-6}.get(family, 0)
    pairs = zip(results(family, "onednn", cases), results(family, "stock", cases))
    for seed, (found, expected) in enumerate(pairs):
        for number, (one, other) in enumerate(zip(found, expected)):
            where = f"{family.__name__}, seed {seed}, result {number}"
            assert one.shape == other.shape, where
            np.testing.assert_allclose(one, other, within, within, err_msg=where)


def check_graph(seed):
    """Also that what else is fetched, and so how the ops are fused, changes no bit."""
    with tf.Graph().as_default():
        graph, found = RandomGraph(seed, is_exact=seed % 2 == 0), []
        feeds = [graph.feed(examples) for examples in (7, 64, 1, 7)]
        # Grappler itself rewrites a graph by what is fetched.
        config = tf.ConfigProto()
        config.graph_options.rewrite_options.min_graph_nodes = 10**6
        for kernels, more in [("stock", []), ("onednn", []), ("onednn", graph.tensors[::2])]:
            use_kernels(kernels)
            with tf.Session(config=config) as session:
                found.append([session.run([graph.fetches, more], feed)[0] for feed in feeds])
    expected, fused, watched = (tf.nest.flatten(each) for each in found)
    np.testing.assert_equal(watched, fused, f"seed {seed}")
    for one, other in zip(fused, expected):
        within = 0 if graph.is_exact else 1e-3 * (1 + np.abs(other).max())
        assert one.shape == other.shape, f"seed {seed}"
        np.testing.assert_allclose(one, other, 0, within, err_msg=f"seed {seed}")
