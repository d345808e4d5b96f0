"""One exchange while its graph is being built.

GRACE's methods pass on a tensor and little else. The built-in memories and communicators find the
rest here: the ranks, the names of collectives, and the list of state that awaits the commit.
"""

import contextlib
import itertools
import os
import threading
from typing import Iterator, List, NamedTuple, Optional, Union

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group, collective_name

_building = threading.local()


class Options(NamedTuple):
    """How one call wants its tensors reduced."""

    group: Group
    average: bool = True
    prescale: Union[float, tf.Tensor] = 1.0
    """Applied before the memory, so it sets the units of the state."""
    postscale: Union[float, tf.Tensor] = 1.0
    device: str = ""
    """Where allreduces run. Gathered payloads stay on the host, which makes and reads them."""


class Item(NamedTuple):
    """One tensor of an exchange."""

    tensor: tf.Tensor
    name: str
    """As the user knows it."""
    key: str
    """Unique in the graph and the same on every rank. It names the state and the collectives."""


class Transaction:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.group = options.group
        self.slots: List[str] = []
        """Staged, and to be committed or dropped together."""
        self.local_flags: List[tf.Tensor] = []
        """Finiteness that only this rank knows, and that the ranks have yet to agree on."""
        self.agreed_flags: List[tf.Tensor] = []
        self.payloads: List[tf.Tensor] = []
        self.item: Optional[Item] = None
        self.knows_of_sum = False
        """Whether the communicator has asked for the divisor of this item."""
        self._collectives = itertools.count()
        self._last_sum: List[tf.Tensor] = []

    @staticmethod
    def current() -> Optional["Transaction"]:
        return getattr(_building, "transaction", None)

    @contextlib.contextmanager
    def handling(self, item: Item) -> Iterator[None]:
        """Makes this the current transaction while GRACE's methods are called for one tensor."""
        outer = self.current()
        _building.transaction = self
        self.item, self.knows_of_sum, self._collectives = item, False, itertools.count()
        try:
            yield
        finally:
            _building.transaction = outer

    def key_for(self, name: str) -> str:
        return self.item.key if self.item and self.item.name == name else name

    def next_collective(self) -> str:
        assert self.item is not None
        return collective_name(self.item.key, f"part {next(self._collectives)}")

    def divisor(self, compressor_averages: bool) -> int:
        self.knows_of_sum = True
        return self.group.size if self.options.average and compressor_averages else 1

    def sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        """An allreduce that gives the same bits in every run."""
        # Horovod fuses whichever sums are ready together, and from three ranks up that changes the
        # order of the additions. One sum at a time leaves it nothing to fuse.
        may_reorder = self.group.size > 2 and os.environ.get("HOROVOD_FUSION_THRESHOLD") != "0"
        with tf.control_dependencies(self._last_sum if may_reorder else []):
            self._last_sum = [self.group.sum(tensor, name, self.options.device)]
        return self._last_sum[0]
