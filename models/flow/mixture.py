"""A mixture of logistic distributions, by the logit of its cumulative distribution F.

Everything is kept as a logarithm, so nothing overflows where F is near 0 or 1.
"""

from typing import NamedTuple, Tuple

import tensorflow.compat.v1 as tf

SMALLEST_LOG_SCALE = -7.0
_BISECTIONS = 200
_TOLERANCE = 1e-9  # Far below what the float32 result can hold.


class Mixture(NamedTuple):
    """The components lie along the last axis."""

    log_weights: tf.Tensor
    means: tf.Tensor
    log_scales: tf.Tensor

    @classmethod
    def from_outputs(cls, logits: tf.Tensor, means: tf.Tensor, log_scales: tf.Tensor) -> "Mixture":
        log_weights = logits - tf.reduce_logsumexp(logits, -1, keepdims=True)
        return cls(log_weights, means, tf.maximum(log_scales, SMALLEST_LOG_SCALE))

    def logit(self, x: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        """logit F(x), and the logarithm of its slope, ln f - ln F - ln(1 - F)."""
        z = (x[..., None] - self.means) * tf.exp(-self.log_scales)
        softplus = tf.nn.softplus(z)
        log_above = self.log_weights - softplus
        log_below = log_above + z
        below, above, density = (
            tf.reduce_logsumexp(terms, -1)
            for terms in (log_below, log_above, log_below - softplus - self.log_scales)
        )
        return below - above, density - below - above

    def solve(self, logit: tf.Tensor) -> tf.Tensor:
        """The x at which logit F(x) is `logit`, by bisection in float64. It has no gradient."""
        exact = Mixture(*(tf.cast(tf.stop_gradient(part), tf.float64) for part in self))
        target = tf.cast(tf.stop_gradient(logit), tf.float64)
        # F lies between its components', so the answer lies between theirs.
        answers = exact.means + target[..., None] * tf.exp(exact.log_scales)

        def is_open(low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
            return tf.reduce_any(high - low > _TOLERANCE * (1 + tf.abs(low)))

        def halve(low: tf.Tensor, high: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
            middle = (low + high) / 2
            is_past = exact.logit(middle)[0] > target
            return tf.where(is_past, low, middle), tf.where(is_past, middle, high)

        bounds = tf.reduce_min(answers, -1), tf.reduce_max(answers, -1)
        low, high = tf.while_loop(
            is_open, halve, bounds, back_prop=False, maximum_iterations=_BISECTIONS
        )
        return tf.cast((low + high) / 2, logit.dtype)
