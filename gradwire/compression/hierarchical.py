"""`Hierarchical`: dense inside a host, and compressed once between the hosts."""

from typing import Any, List, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.collectives import hosts
from gradwire.collectives.group import Group, collective_name
from gradwire.compression.communicators import Allgather, Allreduce, Communicator, uncompressed
from gradwire.compression.compressor import Compressor, Context, is_summable
from gradwire.compression.engine import exchange
from gradwire.compression.engine.plan import TensorStep, fusable
from gradwire.compression.engine.traffic import ExchangeResult
from gradwire.compression.engine.transaction import ExchangeOptions, Item
from gradwire.compression.memory import Memory
from gradwire.errors import UsageError
from gradwire.sparse import Gradient, all_finite, map_values, values_of


class Hierarchical(Communicator):
    """A host's link carries one payload, however many ranks the host has.

    The ranks of a host take their mean through shared memory. Each then compresses that mean, so
    that they all keep the same memory, and the first one exchanges the payload with the other
    hosts. The other arguments are `Communicator`'s.

    Args:
        ranks_per_host: takes so many consecutive ranks for one host, whatever their hosts are.
    """

    fused_transport = Allgather.fused_transport

    def __init__(
        self,
        compressor: Compressor,
        memory: Optional[Memory] = None,
        world_size: Optional[int] = None,
        *,
        ranks_per_host: Optional[int] = None,
        dense_steps: int = 0,
        dense_below: int = 0,
        dense_names: Any = "",
    ) -> None:
        super().__init__(
            compressor,
            memory,
            world_size,
            dense_steps=dense_steps,
            dense_below=dense_below,
            dense_names=dense_names,
        )
        if ranks_per_host is not None:
            ranks_per_host = arguments.count("ranks_per_host", ranks_per_host)
        self.ranks_per_host = ranks_per_host
        hosts.announce(ranks_per_host)

    @fusable
    def send_receive(self, tensors: Sequence[tf.Tensor], ctx: Context) -> tf.Tensor:
        return self._between_hosts().send_receive(tensors, ctx)

    def weight_in(self, group: Group) -> float:
        across = hosts.host_group(group, self.ranks_per_host)
        return across.weight if across else 1.0

    def _between_hosts(self) -> Communicator:
        kind = Allreduce if is_summable(self.compressor) else Allgather
        return kind(self.compressor, self.memory)

    def _check_compressor(self) -> None:
        self.fused_transport = self._between_hosts().fused_transport  # type: ignore[assignment]

    def exchange_items(
        self,
        items: Sequence[Item],
        options: ExchangeOptions,
        local: Sequence[Gradient] = (),
        step: Optional[TensorStep] = None,
    ) -> ExchangeResult:
        self._check_use(options.group)
        plan, dense, options = self._plan(step), self._dense_rule(), self._routed(options)
        across = hosts.host_group(options.group, self.ranks_per_host) if items else None
        if across is None:
            return exchange.exchange(plan, dense, items, options, local)
        for item in items:
            if not item.tensor.dtype.is_floating:
                raise UsageError(
                    f"Hierarchical takes floating-point tensors, and {item.name} is none."
                )
        within = options._replace(
            group=across.neighbours, average=True, postscale=1.0, riders=(), transport=None
        )
        own = [item.tensor for item in items]
        if options.transport is None:
            own = _once_all_have_begun(items, options.group)
        routed = exchange.rerouted(items, own, " in a host")
        means = uncompressed().exchange_items(routed, within, local).results
        total = options.group.size if plan.averages and not options.average else 1
        between = options._replace(
            group=across,
            average=True,
            riders=(),
            prescale=across.weight,
            postscale=options.postscale * total,
        )
        shared = exchange.rerouted(items, means)
        return exchange.exchange(plan, dense, shared, between, means[len(items) :])


def _once_all_have_begun(items: Sequence[Item], group: Group) -> List[Gradient]:
    """The tensors, after a small collective of all ranks.

    A rank that has left, or has got SIGTERM, stops the others there, as they share no other.
    It follows the last layer's gradient, and so is over before the backward pass is.
    """
    earliest = values_of(max(items, key=exchange.last_layer_first).tensor)
    name = collective_name("begun", *sorted(item.key for item in items))
    with tf.control_dependencies([exchange.all_ranks_agree(group, [all_finite([earliest])], name)]):
        return [map_values(tf.identity, item.tensor) for item in items]
