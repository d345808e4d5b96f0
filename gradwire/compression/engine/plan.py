"""All that the engine is told about a communicator and its parts."""

import re
from typing import Callable, NamedTuple, Optional, Sequence, Set, TypeVar

import tensorflow.compat.v1 as tf

from gradwire.compression.engine.codecs import Codec, Feedback
from gradwire.compression.engine.transaction import Item
from gradwire.compression.engine.transports import Transport

TensorStep = Callable[[tf.Tensor, str], tf.Tensor]
Method = TypeVar("Method")

_fusable: Set[object] = set()


class Fused(NamedTuple):
    """The work of a memory, a compressor and a communicator, as the kernels do it for a bucket."""

    feedback: Feedback
    codec: Codec
    transport: Transport


class ExchangePlan(NamedTuple):
    label: str
    """Names the parts in messages."""
    fused: Optional[Fused]
    """None if a part has a method of the user's own."""
    step: TensorStep
    """Exchanges one tensor that is not fused."""
    averages: bool
    """Whether `step` divides by the number of ranks."""
    received_share: Callable[[int], float]
    """As `Transport.received_share`."""


class DenseRule(NamedTuple):
    """What is left uncompressed, and how that is exchanged. `Communicator` describes the rule."""

    plan: ExchangePlan
    steps: int = 0
    below: int = 0
    names: Sequence[str] = ()

    def covers(self, item: Item) -> bool:
        size = item.shape.num_elements()
        return (
            not item.tensor.dtype.is_floating
            or (size is not None and size < self.below)
            or any(re.search(pattern, item.name) for pattern in self.names)
        )


def fusable(method: Method) -> Method:
    """Declares that the fused path does this method's work, and so need not call it."""
    _fusable.add(method)
    return method


def is_fusable(part: object, *methods: str) -> bool:
    """Whether all these methods are `fusable`: no subclass and no instance has replaced one."""
    return all(
        getattr(type(part), method, None) in _fusable and method not in vars(part)
        for method in methods
    )
