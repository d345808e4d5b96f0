"""What a flow is, and how flows are put together."""

import abc
from typing import Any, Callable, NamedTuple, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire.models.precision import Precision, precision_named
from gradwire.models.randomness import RandomKey

Values = Any
"""A batch of NHWC images, or a pair of such halves."""

Result = Tuple[Values, tf.Tensor]
"""The output, and each example's log-determinant of the Jacobian."""


class VarConfig(NamedTuple):
    init: bool = False
    """The pass also sets each layer's weights from the statistics of its batch."""

    ema: Any = None
    """Something with `average(variable)`, whose result is then used in the variable's place."""

    dtype: tf.DType = tf.float32
    """Of the couplings' networks. The flow's own values and all weights stay float32."""

    @property
    def precision(self) -> Precision:
        return precision_named("fp16" if self.dtype == tf.float16 else "fp32")

    def weights(self, name: str, shape: Sequence[int], initializer: Any) -> Any:
        variable = tf.get_variable(name, shape, tf.float32, initializer)
        return variable if self.ema is None or self.init else self.ema.average(variable)


class Pass(NamedTuple):
    """The keywords of `forward` and `inverse`."""

    vcfg: VarConfig = VarConfig()
    dropout_p: float = 0.0
    key: Optional[RandomKey] = None
    """Of the dropout, and of a dequantiser's noise."""
    context: Optional[tf.Tensor] = None


class Flow(abc.ABC):
    """An invertible map. Its first use makes its variables, so it belongs to one graph."""

    @abc.abstractmethod
    def forward(self, x: Values, **options: Any) -> Result:
        """`options` are the fields of `Pass`."""

    @abc.abstractmethod
    def inverse(self, y: Values, **options: Any) -> Result:
        """Undoes `forward`. Its log-determinant is the negative of that one's."""


class Compose(Flow):
    def __init__(self, flows: Sequence[Flow]) -> None:
        self.flows = list(flows)

    def forward(self, x: Values, **options: Any) -> Result:
        return _chain([flow.forward for flow in self.flows], x, options)

    def inverse(self, y: Values, **options: Any) -> Result:
        return _chain([flow.inverse for flow in reversed(self.flows)], y, options)


class Inverse(Flow):
    def __init__(self, base_flow: Flow) -> None:
        self.base_flow = base_flow

    def forward(self, x: Values, **options: Any) -> Result:
        return self.base_flow.inverse(x, **options)

    def inverse(self, y: Values, **options: Any) -> Result:
        return self.base_flow.forward(y, **options)


def scoped(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `function` a variable scope of its own now, which all of its calls share."""
    with tf.variable_scope(None, name, auxiliary_name_scope=False) as scope:
        pass

    def call(*arguments: Any) -> Any:
        shared = tf.variable_scope(scope, reuse=tf.AUTO_REUSE, auxiliary_name_scope=False)
        with shared, tf.name_scope(name):
            return function(*arguments)

    return call


def per_example(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, list(range(1, values.shape.ndims)))


def for_each_example(value: Any, like: Values) -> tf.Tensor:
    """A log-determinant that does not depend on the example."""
    images = tf.nest.flatten(like)[0]
    return tf.fill(tf.shape(images)[:1], tf.cast(value, images.dtype))


def _chain(steps: Sequence[Any], values: Values, options: Any) -> Result:
    total = for_each_example(0, values)
    for step in steps:
        values, log_determinant = step(values, **options)
        total += log_determinant
    return values, total
