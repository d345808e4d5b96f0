"""Flow++ (Ho et al., 2019): the flow, its variational dequantiser, and their objective."""

import math
from typing import Any, Callable, List, NamedTuple, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError
from gradwire.models.flow import network
from gradwire.models.flow.base import Compose, Flow, Inverse, Pass, Result, per_example, scoped
from gradwire.models.flow.coupling import MixLogisticAttnCoupling
from gradwire.models.flow.elementwise import ImgProc, Norm, Pointwise, Sigmoid
from gradwire.models.flow.rearranging import (
    ChannelSplit,
    CheckerboardSplit,
    SpaceToDepth,
    TupleFlip,
)


class Architecture(NamedTuple):
    """The defaults are the published CIFAR-10 model, of 31,443,440 parameters."""

    filters: int = 96
    blocks: int = 10
    components: int = 32
    heads: int = 4

    steps: Sequence[int] = (4, 2, 3)
    """Under a column split; then, at half the size, under a channel and a column split."""

    dequant_steps: int = 4
    dequant_blocks: int = 2
    context_filters: int = 32
    context_blocks: int = 3


class Dequantizer(Flow):
    """Adds to whole-numbered pixels a noise from 0 to 1 that depends on the image.

    `forward` gives x + u and -ln q(u | x). It needs a `key`. `inverse` rounds down, which has no
    log-determinant.

    Args:
        noise_flow: turns standard normal noise, given a `context`, into the logit of u.
    """

    def __init__(self, noise_flow: Flow, filters: int = 32, blocks: int = 3) -> None:
        self.noise_flow = Compose([noise_flow, Sigmoid()])
        self._filters, self._blocks = filters, blocks
        self._context = scoped("context", self._describe)

    def forward(self, x: tf.Tensor, **options: Any) -> Result:
        given = Pass(**options)
        if given.key is None:
            raise UsageError("A dequantiser draws noise, and needs key=RandomKey(...).")
        noise = given.key.normal("dequantizer", tf.shape(x))
        noise.set_shape(x.shape)
        options["context"] = self._context(x, given)
        shares, log_determinant = self.noise_flow.forward(noise, **options)
        return x + shares, log_determinant - normal_log_density(noise)

    def inverse(self, y: tf.Tensor, **options: Any) -> Result:
        return tf.floor(y), tf.zeros(tf.shape(y)[:1])

    def _describe(self, x: tf.Tensor, options: Pass) -> tf.Tensor:
        halves, _ = CheckerboardSplit().forward(x / 256 - 0.5)
        hidden = network.convolve(tf.concat(halves, 3), "input", self._filters, 3, options.vcfg)
        for block in range(self._blocks):
            hidden = network.gated_convolution(hidden, f"block_{block}", options, last_side=3)
        return hidden


def construct(architecture: Architecture = Architecture()) -> Tuple[Dequantizer, Flow]:  # noqa: B008
    """The dequantiser and the flow, for images whose sides are multiples of 2 and 4."""

    def group(split: Callable[[], Flow], steps: int, blocks: int) -> List[Flow]:
        flows = [split()]
        for _ in range(steps):
            coupling = MixLogisticAttnCoupling(
                architecture.filters, blocks, architecture.components, architecture.heads
            )
            flows += [Norm(), Pointwise(), coupling, TupleFlip()]
        return [*flows, Inverse(split())]

    with tf.variable_scope("dequantizer"):
        noise = group(CheckerboardSplit, architecture.dequant_steps, architecture.dequant_blocks)
        dequantizer = Dequantizer(
            Compose(noise), architecture.context_filters, architecture.context_blocks
        )
    (first, second, third), blocks = architecture.steps, architecture.blocks
    with tf.variable_scope("flow"):
        flows = [ImgProc(), *group(CheckerboardSplit, first, blocks), SpaceToDepth()]
        flows += group(ChannelSplit, second, blocks) + group(CheckerboardSplit, third, blocks)
    return dequantizer, Compose(flows)


def normal_log_density(values: Any) -> tf.Tensor:
    """Of each example, under the standard normal distribution."""
    parts = tf.nest.flatten(values)
    return tf.add_n([-per_example(tf.square(part) + math.log(2 * math.pi)) / 2 for part in parts])


def bits_per_dim(log_likelihood: Any, dimensions: int) -> Any:
    return -log_likelihood / (dimensions * math.log(2))
