"""Weight initialisers by name, and variables whose first values follow from the graph's seed."""

import functools
import zlib
from typing import Any, Callable, Dict, Sequence

import tensorflow.compat.v1 as tf

InitializerFactory = Callable[..., Any]
"""Takes `seed=` and returns a TensorFlow initialiser."""


def _scaled(scale: float, mode: str, distribution: str) -> InitializerFactory:
    return functools.partial(tf.variance_scaling_initializer, scale, mode, distribution)


INITIALIZERS: Dict[str, InitializerFactory] = {
    "he_normal": _scaled(2.0, "fan_in", "truncated_normal"),
    "he_uniform": _scaled(2.0, "fan_in", "uniform"),
    "glorot_normal": _scaled(1.0, "fan_avg", "truncated_normal"),
    "glorot_uniform": _scaled(1.0, "fan_avg", "uniform"),
    "orthogonal": tf.orthogonal_initializer,
}


def random_weights(name: str, shape: Sequence[int], factory: InitializerFactory) -> tf.Variable:
    """Gets a float32 variable in the current variable scope.

    In a seeded graph its first value depends on that seed and its full name alone. TensorFlow's
    default would also depend on how many ops were built before it.
    """
    seed = None
    if tf.get_default_graph().seed is not None:
        seed = zlib.crc32(f"{tf.get_variable_scope().name}/{name}".encode())
    return tf.get_variable(name, shape, tf.float32, factory(seed=seed), use_resource=True)


def constant_weights(
    name: str, shape: Sequence[int], value: float, trainable: bool = True
) -> tf.Variable:
    start = tf.constant_initializer(value)
    return tf.get_variable(name, shape, tf.float32, start, trainable=trainable, use_resource=True)
