"""NeuMF (He et al., 2017), and the ranking metrics that judge it."""

import functools
from typing import NamedTuple, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.models.precision import FLOAT32, Precision
from gradwire.models.randomness import RandomKey, dropout
from gradwire.models.weights import (
    INITIALIZERS,
    InitializerFactory,
    constant_weights,
    random_weights,
)

_SMALL_NORMAL = functools.partial(tf.random_normal_initializer, stddev=0.01)
_LECUN_UNIFORM = functools.partial(tf.variance_scaling_initializer, 1.0, "fan_in", "uniform")


class NeuMF(NamedTuple):
    num_users: int
    num_items: int
    num_factors: int
    layer_sizes: Sequence[int]
    """The first is the width of a user's and an item's columns together."""

    dropout_rate: float = 0.0
    precision: Precision = FLOAT32
    separate_tables: bool = False
    """Keeps the factors apart from the layers' columns, whose larger gradients top-k prefers."""

    def logits(
        self, users: tf.Tensor, items: tf.Tensor, key: Optional[RandomKey] = None
    ) -> tf.Tensor:
        """One float32 logit for each pair. Calls share weights; without a key none drops out."""
        with tf.variable_scope("neumf", reuse=tf.AUTO_REUSE, auxiliary_name_scope=False):
            user_factors, user_rest = self._embed("user_embeddings", self.num_users, users)
            item_factors, item_rest = self._embed("item_embeddings", self.num_items, items)
            hidden = tf.concat([user_rest, item_rest], 1)
            for number, width in enumerate(self.layer_sizes[1:], 1):
                name = f"dense_{number}"
                hidden = self._dense(name, hidden, width, INITIALIZERS["glorot_uniform"])
                hidden = dropout(tf.nn.relu(hidden), self.dropout_rate, key, name)
            both = tf.concat([self.precision.cast(user_factors * item_factors), hidden], 1)
            return tf.cast(
                tf.squeeze(self._dense("output", both, 1, _LECUN_UNIFORM), 1), tf.float32
            )

    def _embed(self, name: str, rows: int, ids: tf.Tensor) -> Sequence[tf.Tensor]:
        widths = [self.num_factors, self.layer_sizes[0] // 2]
        if self.separate_tables:
            tables = [
                random_weights(f"{name}/{part}", [rows, width], _SMALL_NORMAL)
                for part, width in zip(("factors", "layers"), widths)
            ]
            return [self.precision.cast(tf.gather(one, ids)) for one in tables]
        table = random_weights(name, [rows, sum(widths)], _SMALL_NORMAL)
        # Rounded after the lookup, so that the rows of a repeated id are summed in float32.
        return list(tf.split(self.precision.cast(tf.gather(table, ids)), widths, 1))

    def _dense(
        self, name: str, inputs: tf.Tensor, width: int, initializer: InitializerFactory
    ) -> tf.Tensor:
        cast = self.precision.cast
        kernel = random_weights(f"{name}/kernel", [int(inputs.shape[1]), width], initializer)
        bias = constant_weights(f"{name}/bias", [width], 0)
        return cast(tf.nn.bias_add(tf.matmul(inputs, cast(kernel)), cast(bias)))


def duplicate_mask(items: tf.Tensor) -> tf.Tensor:
    """True where the same item comes again later in its row, so never in the last column."""
    columns = tf.range(tf.shape(items)[1])
    is_later = columns[:, None] < columns[None, :]
    return tf.reduce_any(tf.equal(items[:, :, None], items[:, None, :]) & is_later, 2)


def hits_and_gains(scores: tf.Tensor, mask: tf.Tensor, top_k: int) -> Tuple[tf.Tensor, tf.Tensor]:
    """Each row's share of HR@K and NDCG@K, where the positive is in the last column.

    The positive loses ties, masked negatives do not count, and a row with a NaN is a miss.
    """
    counted = ~tf.cast(mask[:, :-1], tf.bool)
    negatives, positive = scores[:, :-1], scores[:, -1:]
    ranks = tf.reduce_sum(tf.cast(counted & (negatives >= positive), tf.float32), 1)
    has_nan = tf.reduce_any(counted & tf.is_nan(negatives), 1) | tf.is_nan(positive[:, 0])
    hits = tf.cast((ranks < top_k) & ~has_nan, tf.float32)
    return hits, hits * tf.log(2.0) / tf.log(ranks + 2)
