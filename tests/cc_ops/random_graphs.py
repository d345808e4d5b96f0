"""Seeded random graphs of the ops that are fused, with their gradients."""

import numpy as np
import tensorflow.compat.v1 as tf

# These keep small whole numbers whole, so that sums are exact in any order.
EXACT = [
    tf.negative,
    tf.abs,
    tf.nn.relu,
    tf.nn.relu6,
    lambda x: tf.nn.leaky_relu(x, 2.0),
    lambda x: tf.clip_by_value(x, -2.0, 3.0),
    lambda x: x * tf.cast((x > 0) & ~tf.equal(x, 2), tf.float32),
    lambda x: tf.stop_gradient(x) - tf.zeros_like(x),
    lambda x: 1 - 2 * x,
]
SMOOTH = [
    tf.tanh,
    tf.sigmoid,
    tf.nn.elu,
    tf.nn.softplus,
    tf.nn.softmax,
    tf.nn.log_softmax,
    lambda x: tf.exp(-tf.square(x)),
    lambda x: tf.log(2 + x**2) * tf.rsqrt(1 + x * x),
    lambda x: x / tf.sqrt(1 + tf.reduce_mean(x**2, -1, keepdims=True)),
    lambda x: x - tf.reduce_logsumexp(x, -1, keepdims=True),
]
EXACT_PAIRS = [tf.add, tf.subtract, tf.maximum, tf.minimum, lambda x, y: tf.where_v2(x > y, x, -y)]
SMOOTH_PAIRS = [tf.add, tf.subtract, lambda x, y: tf.tanh(x * y), lambda x, y: x / (1 + y * y)]


class RandomGraph:
    """Its `fetches` take a `feed` of any number of examples."""

    def __init__(self, seed, is_exact, steps=14):
        self.random, self.is_exact = np.random.RandomState(seed), is_exact
        self.inputs, self.batch = [], self.pick([None, None, 6])
        sides = [[5], [4, 3], [2, 8, 4], [33, 16], [1100], [6, 5, 70], [5003]]
        self.tensors = [self.fed(self.pick(sides))]
        changes = [self.map, self.map, self.pair, self.pair, self.reduce, self.rearrange]
        for _ in range(steps):
            self.tensors.append(self.pick(changes)(self.pick(self.tensors[-3:])))
        ends = [self.tensors[-1], self.pick(self.tensors)]
        slopes = tf.gradients([tf.reduce_sum(each) for each in ends], self.inputs)
        self.fetches = [*ends, *(each for each in slopes if each is not None)]

    def pick(self, choices):
        return choices[self.random.randint(len(choices))]

    def fed(self, sides, has_batch=True):
        self.inputs.append(tf.placeholder(tf.float32, [self.batch] * has_batch + sides))
        return self.inputs[-1]

    def feed(self, examples):
        def values(tensor):
            shape = [examples if side is None else side for side in tensor.shape.as_list()]
            return self.random.randint(-2, 3, shape) if self.is_exact else self.random.randn(*shape)

        return {tensor: values(tensor) for tensor in self.inputs}

    def map(self, x):
        return self.pick(EXACT if self.is_exact else SMOOTH)(x)

    def pair(self, x):
        sides = x.shape.as_list()[1:]
        alike = [each for each in self.tensors if each.shape.as_list()[1:] == sides]
        some = [self.pick([1, side]) for side in sides]
        other = self.pick(
            [
                lambda: self.pick(alike),
                lambda: self.fed(some),
                lambda: self.fed(some[self.random.randint(len(some) + 1) :], has_batch=False),
            ]
        )()
        combine = self.pick(EXACT_PAIRS if self.is_exact else SMOOTH_PAIRS)
        return combine(*[x, other][:: self.pick([1, -1])])

    def reduce(self, x):
        axes = [axis for axis in range(x.shape.ndims) if self.random.rand() < 0.4] or [-1]
        if not self.is_exact:
            return x - tf.reduce_mean(x, axes, keepdims=True)
        extreme = tf.stop_gradient(self.pick([tf.reduce_max, tf.reduce_min])(x, axes, True))
        total = tf.reduce_sum(x, axes, keepdims=True)
        return self.pick([x - extreme, tf.stop_gradient(tf.sign(total)) + x])

    def rearrange(self, x):
        sides = x.shape.as_list()[1:]
        axis = self.random.randint(1, len(sides) + 1)
        first = self.random.randint(sides[axis - 1])
        ways = [
            lambda: tf.reshape(x, [-1, *sides[::-1]]),
            lambda: tf.squeeze(tf.expand_dims(x, axis), axis),
            lambda: tf.concat(tf.split(x, [first, -1], axis)[::-1], axis),
            lambda: tf.add_n(tf.split(tf.concat([x, -x, x], axis), 3, axis)),
            lambda: tf.nn.bias_add(x, self.fed(sides[-1:], has_batch=False)),
        ]
        if len(sides) == 3:
            ways += [lambda: tf.transpose(x, [0, 2, 1, 3])] * 2
        if np.prod(sides) < 200:
            ways.append(lambda: tf.tile(x, [1] * len(sides) + [2]))
        return self.pick(ways)()
