"""Builds the flow that `params` describe, and the bound on each image's log-likelihood."""

from typing import Any, Mapping, NamedTuple, Optional, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.arguments import require_choice
from gradwire.errors import UsageError
from gradwire.estimators.flow.params import GROUP_STEPS
from gradwire.models.flow.base import Flow, VarConfig
from gradwire.models.flow.flowpp import Architecture, construct, normal_log_density
from gradwire.models.precision import PRECISIONS
from gradwire.models.randomness import RandomKey

_OTHER_FIELDS = tuple(name for name in Architecture._fields if name != "steps")
_GREY = 128.0


class Bound(NamedTuple):
    log_likelihood: tf.Tensor
    """ln p(x + u) - ln q(u | x) of each image, for one draw of u."""
    dequantized: tf.Tensor
    latents: Any


class FlowModel:
    """Belongs to the default graph."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        constructor = params.get("flow_constructor")
        parts = constructor() if constructor else construct(architecture_of(params))
        is_pair = isinstance(parts, (tuple, list)) and len(parts) == 2
        if not is_pair or not all(hasattr(part, "forward") for part in parts):
            raise UsageError(f"flow_constructor must return (dequantiser, flow); got {parts!r}.")
        self.dequantizer: Flow = parts[0]
        self.flow: Flow = parts[1]

    def bound(self, images: tf.Tensor, vcfg: VarConfig, key: Any, dropout_p: float = 0.0) -> Bound:
        options = {"vcfg": vcfg, "dropout_p": dropout_p, "key": key}
        dequantized, noise_term = self.dequantizer.forward(images, **options)
        latents, log_determinant = self.flow.forward(dequantized, **options)
        total = normal_log_density(latents) + log_determinant + noise_term
        return Bound(total, dequantized, latents)


class ImageKeys:
    """Stands in for a `RandomKey`. An image's noise follows from its pixels and its draw's number.

    So it is the same in any batch and on any rank, in evaluation, prediction and an export.
    """

    def __init__(self, images: tf.Tensor, seed: int, draws: Optional[tf.Tensor] = None) -> None:
        dimensions = int(images.shape[1:].num_elements())
        factors = np.random.RandomState(0).randint(1, 2**32, dimensions + 1, np.int64)
        pixels = tf.cast(tf.reshape(images, [-1, dimensions]), tf.int64)
        self._counters = tf.reduce_sum(pixels * factors[1:], 1)
        if draws is not None:
            self._counters += draws * factors[0]
        self._stream = f"{seed}/image"

    def normal(self, layer: str, shape: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
        return self._draw(RandomKey.normal, layer, shape, dtype)

    def uniform(self, layer: str, shape: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
        return self._draw(RandomKey.uniform, layer, shape, dtype)

    def _draw(self, method: Any, layer: str, shape: Any, dtype: tf.DType) -> tf.Tensor:
        def for_one(counter: tf.Tensor) -> tf.Tensor:
            return method(RandomKey(self._stream, counter), layer, shape[1:], dtype)

        return tf.reshape(tf.map_fn(for_one, self._counters, dtype, back_prop=False), shape)


def architecture_of(params: Mapping[str, Any]) -> Architecture:
    """A field that `params` lack has the published model's value."""
    steps = [params.get(name, count) for name, count in zip(GROUP_STEPS, Architecture().steps)]
    given = {name: params[name] for name in _OTHER_FIELDS if name in params}
    return Architecture(steps=tuple(steps), **given)


def dtype_of(precision: str) -> tf.DType:
    require_choice("precision", precision, PRECISIONS)
    return tf.float16 if precision == "fp16" else tf.float32


def with_a_row(images: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
    """Puts a grey image into an empty batch, whose means would be NaN. Also gives its true size."""
    count = tf.shape(images)[0]
    shape = images.shape.as_list()[1:]
    padded = tf.concat([images, tf.fill([tf.cast(tf.equal(count, 0), tf.int32), *shape], _GREY)], 0)
    padded.set_shape([None, *shape])
    return padded, count
