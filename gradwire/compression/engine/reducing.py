"""Reduces tensors that are not an optimizer's: `allreduce`, `grouped_allreduce` and `step`."""

import warnings
from typing import Any, List, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire.compression.engine import eager, exchange
from gradwire.compression.engine import per_tensor as general
from gradwire.compression.engine.transaction import Item, Options
from gradwire.errors import GradwireWarning
from gradwire.sparse import Gradient, checked, is_sparse, shape_of


@eager.not_converted
def reduce_tensors(
    grc: Any,
    tensors: Sequence[Gradient],
    name: Optional[str],
    options: Options,
    step: Optional[general.Step] = None,
) -> List[Gradient]:
    """One exchange of them all, in any execution mode."""

    def build(items: Sequence[Item], options: Options) -> List[Gradient]:
        return exchange.exchange(grc, items, options, step=step).results

    tensors = [checked(each) if is_sparse(each) else tf.convert_to_tensor(each) for each in tensors]
    if name is None and tf.executing_eagerly():
        name = _name_by_shapes(grc, tensors)
    names = [name and f"{name} {place}" for place in range(len(tensors))]
    items = [
        exchange.make_item(grc.memory, tensor, own_name)
        for tensor, own_name in zip(tensors, [name] if len(tensors) == 1 else names)
    ]
    results = eager.run(grc, build, items, options, step is None)
    return [_with_gradient(grc, item, result, options) for item, result in zip(items, results)]


def _name_by_shapes(grc: Any, tensors: Sequence[Gradient]) -> str:
    name = "unnamed " + ", ".join(f"{each.dtype.name} {shape_of(each)}" for each in tensors)
    if getattr(grc.memory, "_key", None) != "none":
        warnings.warn(
            "In eager mode a tensor without a name is known by its shape and type alone, so "
            f"all that are {name} share one memory. Pass a name for each.",
            GradwireWarning,
            stacklevel=3,
        )
    return name


def _with_gradient(grc: Any, item: Item, result: Gradient, options: Options) -> Gradient:
    """As in Horovod, the gradient is reduced as the tensor was. It is not compressed."""
    if is_sparse(result) or not result.dtype.is_floating:
        return result

    def backward(gradient: Gradient) -> tf.Tensor:
        dense, name = tf.convert_to_tensor(gradient), f"gradient of {item.key}"
        return reduce_tensors(grc._dense(), [dense], name, options)[0]

    constant = tf.stop_gradient(result)
    return tf.custom_gradient(lambda _: (constant, backward))(item.tensor)
