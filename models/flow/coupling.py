"""Flow++'s coupling: one half decides a monotone map of each value of the other."""

from typing import Any, Tuple

import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError
from gradwire.models.flow import network
from gradwire.models.flow.base import Flow, Pass, Result, Values, per_example, scoped
from gradwire.models.flow.mixture import Mixture

_POSITION_DEVIATION = 0.01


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
