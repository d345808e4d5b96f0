"""Random numbers that are a function of a key, so that a resumed job draws the same ones."""

import contextlib
import hashlib
import re
from typing import Any, Iterator, NamedTuple, Optional

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.graphs import recording_ops

# Each op's stateless twin, and what that calls the op's inputs.
_STATELESS = {
    "RandomUniform": (tf.random.stateless_uniform, ["shape"]),
    "RandomUniformInt": (tf.random.stateless_uniform, ["shape", "minval", "maxval"]),
    "RandomStandardNormal": (tf.random.stateless_normal, ["shape"]),
    "TruncatedNormal": (tf.random.stateless_truncated_normal, ["shape"]),
    "Multinomial": (tf.random.stateless_categorical, ["logits", "num_samples"]),
}
GENERATORS = re.compile("Random.*|Multinomial|.*TruncatedNormal|.*CandidateSampler|SampleDist.*")


class RandomKey(NamedTuple):
    """Equal streams, counters and layer names give equal numbers; any difference gives others."""

    stream: str
    counter: tf.Tensor
    """An int64 scalar, which the caller advances from one batch to the next."""

    def seed(self, layer: str) -> tf.Tensor:
        """The `seed` of a `tf.random.stateless_*` op."""
        return tf.stack([tf.constant(_digest(f"{self.stream}/{layer}"), tf.int64), self.counter])

    def uniform(self, layer: str, shape: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, self.seed(layer), dtype=dtype)

    def normal(self, layer: str, shape: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
        return tf.random.stateless_normal(shape, self.seed(layer), dtype=dtype)


def dropout(inputs: tf.Tensor, rate: float, key: Optional[RandomKey], layer: str) -> tf.Tensor:
    """Zeroes a share `rate` of the values and scales up the others. Without a key, does nothing."""
    if key is None or rate == 0:
        return inputs
    kept = tf.cast(key.uniform(layer, tf.shape(inputs)) >= rate, inputs.dtype)
    return inputs * (kept * (1 / (1 - rate)))


@contextlib.contextmanager
def keyed_randomness(key: Optional[RandomKey]) -> Iterator[None]:
    """Makes layers repeatable that take no key, such as tf-slim's and those of `tf.layers`.

    Uniform and normal draws built in the block follow `key`, with the op's name for the layer.
    In a seeded graph, a variable's first value follows from that seed and its name; TensorFlow's
    default also depends on how many ops were built before it.
    """
    with recording_ops() as built:
        yield
    for op in filter(is_draw, built):
        if "/Initializer/" in op.name:
            if op.graph.seed is not None:
                compat.set_attr(op, "seed2", tf.AttrValue(i=_digest(op.name)))
        elif key is not None:
            follow_key(op, key)


def is_draw(op: tf.Operation) -> bool:
    """Whether it takes numbers from a generator that no checkpoint holds."""
    is_seeded = op.op_def.is_stateful and "seed2" in op.node_def.attr
    return bool(is_seeded and GENERATORS.fullmatch(op.type) and "Queue" not in op.type)


def follow_key(op: tf.Operation, key: RandomKey) -> bool:
    """Gives a draw's users numbers that follow `key` instead. False if that cannot be done."""
    # Every turn of a loop would get the same numbers.
    if op.type not in _STATELESS or compat.is_in_loop(op):
        return False
    (drawn,) = op.outputs
    twin, names = _STATELESS[op.type]
    with compat.beside(op):
        keyed = twin(**dict(zip(names, op.inputs)), seed=key.seed(op.name), dtype=drawn.dtype)
    keyed.set_shape(drawn.shape)
    compat.replace_uses(drawn, keyed)
    return True


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)
