"""One exchange while its graph is being built.

GRACE's methods pass on a tensor and little else. The built-in parts find the rest here: the ranks,
the names of collectives, and the list of state that awaits the commit.
"""

import contextlib
import itertools
import threading
from typing import (
    Any,
    Callable,
    Counter,
    Dict,
    Iterable,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    Union,
)

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group, collective_name
from gradwire.compression.engine import state, traffic
from gradwire.errors import UsageError
from gradwire.rank_state import rank_state
from gradwire.sparse import Gradient, all_finite

Factor = Union[float, tf.Tensor]
Finished = Tuple[List[tf.Tensor], tf.Tensor]
"""Results, and whether they are finite."""
Finish = Callable[[tf.Tensor, float], Finished]

_building = threading.local()


class ExchangeOptions(NamedTuple):
    """How one call wants its tensors reduced."""

    group: Group
    average: bool = True
    prescale: Factor = 1.0
    """Applied before the memory, so it sets the units of the state."""
    postscale: Factor = 1.0
    device: str = ""
    """Where allreduces run. Gathered payloads stay on the host, which makes and reads them."""
    step: Optional[tf.Tensor] = None
    """What schedules follow, if that has already been decided."""
    follows_global_step: bool = True
    """False for an optimizer that never increments it."""
    riders: Tuple[tf.Tensor, ...] = ()
    """The results of other messages, which leave with the payloads. None may enter a branch."""
    transport: Any = None
    """Takes the place of the communicator's `Transport` on the fused path."""


class Item(NamedTuple):
    """One tensor of an exchange."""

    tensor: Gradient
    name: str
    """As the user knows it."""
    key: str
    """Unique in the graph and the same on every rank. It names the state and the collectives."""
    shape: tf.TensorShape
    """For `IndexedSlices`, that of the whole table."""


class Transaction:
    def __init__(self, options: ExchangeOptions) -> None:
        self.options = options
        self.group = options.group
        self.slots: Dict[str, None] = {}
        """Staged, and to be committed or dropped together."""
        self.local_flags: List[tf.Tensor] = []
        """Finiteness that only this rank knows, and that the ranks have yet to agree on."""
        self.agreed_flags: List[tf.Tensor] = []
        self.payloads: List[tf.Tensor] = []
        self.repeated_sums: List[tf.Tensor] = []
        """The bytes of allreduces that run only in some steps."""
        self.item: Optional[Item] = None
        self.knows_of_sum = False
        """Whether the communicator has asked for the divisor of this item."""
        self._collectives = itertools.count()
        self._last_sum: List[tf.Tensor] = []
        self._step = options.step
        self._uses: Counter[Tuple[int, str]] = Counter()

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

    def staged_slots(self, owner: object, keys: Sequence[str], kind: str) -> List[str]:
        """Names the slots that an op is about to stage, and lists them for the commit."""
        slots = [slot_of(owner, key, kind) for key in keys]
        self.await_commit(slots)
        return slots

    def await_commit(self, slots: Iterable[str]) -> None:
        for slot in slots:
            if slot in self.slots:
                raise UsageError(f"One exchange updates {slot!r} twice. Give each tensor its name.")
            self.slots[slot] = None

    def key_of_use(self, compressor: object, name: str) -> str:
        """Like `key_of`, but another each time: a subclass may compress a tensor in pieces."""
        key = key_of(name)
        self._uses[id(compressor), key] += 1
        uses = self._uses[id(compressor), key]
        return key if uses == 1 else f"{key} piece {uses}"

    def step(self, key: str, after: tf.Tensor) -> tf.Tensor:
        """What schedules follow: the global step, or else a count of committed exchanges."""
        if self._step is None:
            global_step = tf.train.get_global_step()
            if global_step is None or not self.options.follows_global_step:
                slots = self.staged_slots(Transaction, [key], "exchanges")
                self._step = state.count(slots, [0], after)[0][0]
            else:
                self._step = tf.cast(global_step, tf.int64) + 0
        return self._step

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
        may_reorder = self.group.size > 2 and not Group.is_fusion_off
        with tf.control_dependencies(self._last_sum if may_reorder else []):
            self._last_sum = [self.group.sum(tensor, name, self.options.device)]
        return self._last_sum[0]

    def sum_and_finish(self, tensor: tf.Tensor, name: str, finish: Finish) -> Finished:
        """`finish(total, factor)`, where `factor` times `total` is the ranks' sum.

        A float16 sum can overflow though the mean fits. Dividing first would cost the smallest
        values their digits in every step, so only a step that has overflowed is summed again.
        """
        results, finite = finish(self.sum(tensor, name), 1.0)
        if tensor.dtype.base_dtype != tf.float16 or self.group.size == 1:
            return results, finite
        factor = headroom(self.group.size)

        def again() -> Finished:
            total = self.group.sum(tensor * (1 / factor), f"{name}_again", self.options.device)
            return finish(total, factor)

        self.repeated_sums.append(tf.cast(~finite, tf.int64) * traffic.bytes_of(tensor))
        results, finite = tf.cond(finite, lambda: (results, finite), again, strict=True)
        self._last_sum = [finite]
        return results, finite


def headroom(ranks: int) -> float:
    """The power of two that keeps a sum over so many ranks within the range of its terms."""
    return float(2 ** (ranks - 1).bit_length())


def slot_of(owner: object, key: str, kind: str) -> str:
    return rank_state().slot(owner, f"{key}/{kind}")


def key_of(name: str) -> str:
    """The key of the tensor that one of GRACE's methods knows as `name`."""
    transaction = Transaction.current()
    item = transaction and transaction.item
    return item.key if item and item.name == name else name


@contextlib.contextmanager
def current_or_own(purpose: str) -> Iterator[Tuple[Transaction, bool]]:
    """The current transaction; or, for a method that is called by hand, its own, and True."""
    transaction = Transaction.current()
    if transaction is not None:
        yield transaction, False
        return
    key = rank_state().tensor_names.claim(object(), purpose)
    transaction = Transaction(ExchangeOptions(Group()))
    with transaction.handling(Item(None, key, key, tf.TensorShape(None))):
        yield transaction, True


def store(values: Dict[str, tf.Tensor]) -> tf.Operation:
    """Stages values by slot for the current exchange, or commits them at once if there is none."""
    with tf.control_dependencies([state.stage(slot, value) for slot, value in values.items()]):
        finite = all_finite(tf.cast(value, tf.float32) for value in values.values())
    transaction = Transaction.current()
    if transaction is None:
        return state.commit(list(values), [finite])[1].op
    transaction.await_commit(values)
    transaction.local_flags.append(finite)
    return finite.op
