"""Flow++'s coupling: one half decides a monotone map of each value of the other."""

from typing import Any, NamedTuple, Tuple

import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError
from gradwire.models.flow import network
from gradwire.models.flow.base import Flow, Pass, Result, Values, per_example, scoped

SMALLEST_LOG_SCALE = -7.0
_BISECTIONS = 200
_TOLERANCE = 1e-9  # Far below what the float32 result can hold.
_POSITION_DEVIATION = 0.01


class Mixture(NamedTuple):
    """Of logistic distributions, along the last axis, with the cumulative distribution F.

    Everything is kept as a logarithm, so nothing overflows where F is near 0 or 1.
    """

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


class MixLogisticAttnCoupling(Flow):
    """y = logit(F(x)) e^a + b, where F is the distribution of a mixture of logistics.

    Args:
        heads: of the attention over all positions. 0 leaves it out.
        init_scale: the first deviation of the network's outputs.
    """

    def __init__(
        self, filters: int, blocks: int, components: int, heads: int = 4, init_scale: float = 0.1
    ) -> None:
        if heads and filters % heads:
            raise UsageError(f"filters must be a multiple of heads, got {filters} and {heads}.")
        self._filters, self._blocks, self._components = filters, blocks, components
        self._heads, self._init_scale = heads, init_scale
        self._decide = scoped("coupling", self._network)

    def forward(self, x: Values, **options: Any) -> Result:
        kept, changed = x
        log_gain, shift, mixture = self._decide(kept, int(changed.shape[3]), Pass(**options))
        logit, log_slope = mixture.logit(changed)
        return (kept, logit * tf.exp(log_gain) + shift), per_example(log_slope + log_gain)

    def inverse(self, y: Values, **options: Any) -> Result:
        kept, changed = y
        log_gain, shift, mixture = self._decide(kept, int(changed.shape[3]), Pass(**options))
        x = mixture.solve((changed - shift) * tf.exp(-log_gain))
        return (kept, x), -per_example(mixture.logit(x)[1] + log_gain)

    def _network(
        self, kept: tf.Tensor, channels: int, options: Pass
    ) -> Tuple[tf.Tensor, tf.Tensor, Mixture]:
        vcfg, count = options.vcfg, self._components
        height, width = kept.shape.as_list()[1:3]
        hidden = network.convolve(kept, "input", self._filters, 3, vcfg)
        if self._heads:
            initializer = tf.random_normal_initializer(0, _POSITION_DEVIATION)
            table = vcfg.weights("positions", [height, width, self._filters], initializer)
            positions = vcfg.precision.cast(table)
        for block in range(self._blocks):
            with tf.variable_scope(f"block_{block}"):
                hidden = network.gated_convolution(hidden, "convolution", options, options.context)
                hidden = network.layer_norm(hidden, "first_norm", vcfg)
                if self._heads:
                    hidden = network.gated_attention(
                        hidden, "attention", positions, self._heads, options
                    )
                    hidden = network.layer_norm(hidden, "second_norm", vcfg)
        each = 2 + 3 * count
        outputs = network.convolve(hidden, "output", channels * each, 3, vcfg, self._init_scale)
        outputs = tf.reshape(tf.cast(outputs, kept.dtype), [-1, height, width, channels, each])
        gain, shift, *parts = tf.split(outputs, [1, 1, count, count, count], 4)
        return tf.tanh(tf.squeeze(gain, 4)), tf.squeeze(shift, 4), Mixture.from_outputs(*parts)
