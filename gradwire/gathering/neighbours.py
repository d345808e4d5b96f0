"""A bank of every example's features, held alike by all ranks, for nearest-neighbour queries."""

from typing import Tuple

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.gathering.tensors import all_gather
from gradwire.graphs import TensorLike


class FeatureBank:
    """Its variables are global and not trainable, so checkpoints keep them.

    Attributes:
        features: [size, dimension], each row of length 1, or 0 until it is filled.
    """

    def __init__(self, size: int, dimension: int = 128, name: str = "feature_bank") -> None:
        size, dimension = arguments.count("size", size), arguments.count("dimension", dimension)
        self._size = size
        with tf.name_scope(name):
            self.features, self._filled = (
                tf.Variable(tf.zeros(shape), trainable=False, name=part, use_resource=True)
                for part, shape in (("features", [size, dimension]), ("filled", [size]))
            )

    def update(self, indices: TensorLike, features: TensorLike) -> tf.Operation:
        """An op that stores all ranks' rows on every rank. All run it together, some with no rows.

        Of rows with one index, the highest rank's last is kept.
        """
        indices, features = all_gather((tf.cast(indices, tf.int64), _normalized(features)))
        distinct, groups = tf.unique(indices)
        last = tf.unsorted_segment_max(tf.range(tf.size(groups)), groups, tf.size(distinct))
        return tf.group(
            tf.scatter_update(self.features, distinct, tf.gather(features, last)),
            tf.scatter_update(self._filled, distinct, tf.ones_like(distinct, tf.float32)),
        )

    def nearest(self, queries: TensorLike, k: int = 1) -> Tuple[tf.Tensor, tf.Tensor]:
        """The cosine similarities and indices of each query's neighbours, [queries, k], best first.

        It needs no other rank. A tie goes to the lower index. Where fewer than `k` rows are
        filled, the rest are -inf and -1.
        """
        k = arguments.whole("k", k, 1, self._size)
        similarities = tf.matmul(_normalized(queries), self.features, transpose_b=True)
        best, indices = tf.math.top_k(similarities + tf.log(self._filled), k)
        return best, tf.where_v2(tf.is_inf(best), -1, indices)


def _normalized(rows: TensorLike) -> tf.Tensor:
    return tf.math.l2_normalize(tf.stop_gradient(tf.cast(rows, tf.float32)), axis=1)
