"""`--accumulate`: a step on the mean of several batches' gradients.

For all but a step's last batch the loop runs only the additions, which touch no link. The sums are
empty between steps, and no checkpoint holds them.
"""

from typing import Callable, List

import tensorflow.compat.v1 as tf

from gradwire.compat import GradsAndVars
from gradwire.rank_state import rank_state
from gradwire.sparse import Gradient, checked, is_sparse, widened


class Accumulation:
    """Of one batch, it builds nothing."""

    def __init__(self, loss: tf.Tensor, pairs: GradsAndVars, batches: int) -> None:
        self.batch_loss, self._batches = loss, batches
        self.loss, self.pairs = loss, pairs
        """The means, in a step's last batch."""
        self.additions: List[tf.Operation] = []
        self.resets: List[tf.Operation] = []
        """To run with the step."""
        self.conditions: List[tf.Tensor] = []
        """To feed with true beside the additions."""
        self._variables: List[tf.Variable] = []
        if batches == 1:
            return
        with tf.name_scope("gradwire_accumulation"):
            self.loss = self._mean(loss)
            self.pairs = [(self._mean_gradient(*pair), pair[1]) for pair in pairs]
            start = tf.variables_initializer(self._variables)
        rank_state().after_restore.append(lambda session: session.run(start))

    def in_each_batch(self, is_applied: tf.Tensor) -> tf.Tensor:
        """For what follows every batch, such as a moving average. Only the last can tell."""
        if self._batches == 1:
            return is_applied
        self.conditions.append(tf.placeholder_with_default(is_applied, []))
        return self.conditions[-1]

    def _mean_gradient(self, gradient: Gradient, variable: tf.Variable) -> Gradient:
        if not is_sparse(gradient):
            return self._mean(gradient)
        rows = checked(gradient, variable.shape)
        values, indices = map(self._joined, (rows.values, rows.indices))
        return tf.IndexedSlices(values / self._batches, indices, rows.dense_shape)

    def _mean(self, tensor: tf.Tensor) -> tf.Tensor:
        wide = widened(tensor)
        # A lone zero broadcasts, so that a step need not clear as many numbers as it has weights.
        total = self._collected(wide, tf.add, lambda: tf.zeros([], wide.dtype))
        total.set_shape(tensor.shape)
        return tf.cast(total / self._batches, tensor.dtype)

    def _joined(self, tensor: tf.Tensor) -> tf.Tensor:
        """Rows stay rows, so that an embedding costs only what is looked up."""
        shape = [0, *tensor.shape.as_list()[1:]]
        joined = self._collected(
            tensor, lambda *both: tf.concat(both, 0), lambda: tf.zeros(shape, tensor.dtype)
        )
        joined.set_shape([None, *shape[1:]])
        return joined

    def _collected(
        self, tensor: tf.Tensor, combine: Callable[..., tf.Tensor], empty: Callable[[], tf.Tensor]
    ) -> tf.Tensor:
        """`tensor`, combined with those of the step's earlier batches."""
        with tf.control_dependencies(None):
            kept = tf.Variable(
                empty, False, collections=[], use_resource=True, shape=tf.TensorShape(None)
            )
        self._variables.append(kept)
        total = combine(kept.read_value(), tensor)
        self.additions.append(kept.assign(total, read_value=False))
        with tf.control_dependencies([total]):
            self.resets.append(kept.assign(empty(), read_value=False))
        return total
