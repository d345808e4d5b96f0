"""Exchanges the gradients of a tape or of a Keras optimizer, in any execution mode."""

import weakref
from typing import Collection, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple, Union

import horovod.tensorflow as horovod
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.compression.communicators import Communicator
from gradwire.compression.engine import eager, exchange
from gradwire.compression.engine.traffic import ExchangeResult
from gradwire.compression.engine.transaction import ExchangeOptions, Item
from gradwire.optimizers import scalers
from gradwire.optimizers.accumulation import accumulate
from gradwire.sparse import Gradient, densify, times

Source = Union[tf.Variable, tf.Tensor]


class Reduction(NamedTuple):
    """A wrapper's arguments, once they are checked."""

    grace: Communicator
    device: str = ""
    average: bool = True
    predivide: float = 1.0
    process_set: Optional[horovod.ProcessSet] = None
    scale_local_gradients: bool = True
    loss_scale: scalers.LossScale = None
    passes: int = 1
    average_passes: bool = False
    follows_global_step: bool = True
    sparse_as_dense: bool = False

    def item(self, owner: object, gradient: Gradient, name: str, source: Source) -> Item:
        if self.sparse_as_dense:
            gradient = densify(gradient, source.shape)
        return exchange.make_item(owner, gradient, name, source.shape)

    def options(self, loss_scale: scalers.LossScale) -> ExchangeOptions:
        # Predividing protects a sum of payloads. Gathered ones have none, and may not be linear.
        transport = self.grace.fused_transport
        predivide = 1.0 if transport and transport.gathers else self.predivide
        options = ExchangeOptions(
            Group(self.process_set),
            self.average,
            1 / predivide,
            predivide,
            self.device,
            follows_global_step=self.follows_global_step,
        )
        return scalers.in_unscaled_units(options, loss_scale)

    def run(
        self, items: Sequence[Item], options: ExchangeOptions, local_keys: Collection[str]
    ) -> Tuple[ExchangeResult, Optional[tf.Tensor]]:
        """Exchanges `items`, but for the local ones. The results are those of all, in order.

        With several passes, it also returns whether this one must be applied.
        """

        def exchange_shared(items: Sequence[Item], options: ExchangeOptions) -> ExchangeResult:
            shared = [item for item in items if item.key not in local_keys]
            local = [item for item in items if item.key in local_keys]
            share = options.prescale * options.postscale
            share /= options.group.size if self.scale_local_gradients else 1
            kept = [times(item.tensor, share) for item in local]
            exchanged = self.grace.reduce_items(shared, options, kept)
            results = {item.key: value for item, value in zip(shared + local, exchanged.results)}
            return exchanged._replace(results=[results[item.key] for item in items])

        if self.passes == 1:
            return exchange_shared(items, options), None
        with tf.name_scope("gradwire_accumulate"):
            return accumulate(exchange_shared, items, options, self.passes, self.average_passes)


class ReducedGradients(NamedTuple):
    gradients: List[Optional[Gradient]]
    is_due: Optional[tf.Tensor]
    """With several passes, whether this one must be applied."""


_owners: Dict[Tuple[int, int], object] = {}


def _owner_of(memory: object, variable: tf.Variable) -> object:
    """Tells variables apart, which in eager mode may share a name, without keeping them alive."""
    key = id(memory), id(variable)
    if key not in _owners:
        _owners[key] = [memory]
        weakref.finalize(variable, _owners.pop, key)
    return _owners[key]


def reduce_gradients(
    reduction: Reduction,
    gradients: Sequence[Optional[Gradient]],
    sources: Sequence[Source],
    local_ids: Collection[int] = (),
) -> ReducedGradients:
    """One exchange of all gradients. None stays None.

    `local_ids` holds the `id` of each source whose gradient stays on its rank.
    """
    grc, this_call = reduction.grace, object()
    items: Dict[int, Item] = {}
    names: Set[str] = set()
    for place, (gradient, source) in enumerate(zip(gradients, sources)):
        if gradient is not None and id(source) not in items:
            item = _item(reduction, this_call, gradient, source, place)
            # Users' subclasses keep state by name, so variables that share one get another.
            items[id(source)] = item._replace(name=item.key) if item.name in names else item
            names.add(item.name)
    if not items:
        return ReducedGradients(list(gradients), None)
    local_keys = frozenset(item.key for source, item in items.items() if source in local_ids)

    def build(items: Sequence[Item], options: ExchangeOptions) -> List[Gradient]:
        exchanged, is_due = reduction.run(items, options, local_keys)
        return exchanged.results if is_due is None else [*exchanged.results, is_due]

    options = reduction.options(reduction.loss_scale)
    variant = reduction.passes, reduction.average_passes, reduction.scale_local_gradients
    results = eager.run(grc, build, list(items.values()), options, (variant, local_keys))
    by_source = dict(zip(items, results))
    is_due = None if reduction.passes == 1 else results[-1]
    return ReducedGradients([by_source.get(id(source)) for source in sources], is_due)


def _item(
    reduction: Reduction, this_call: object, gradient: Gradient, source: Source, place: int
) -> Item:
    """In a graph each call has its own state. Elsewhere a call is a step, and finds the last's."""
    grc = reduction.grace
    if isinstance(source, tf.Variable):
        name = source.name
        owner = _owner_of(grc.memory, source) if eager.is_active() else this_call
    else:
        name = f"source {place} {source.dtype.name} {source.shape}"
        owner = grc.memory if eager.is_active() else this_call
    return reduction.item(owner, gradient, name, source)
