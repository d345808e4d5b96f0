"""PowerSGD (Vogels et al. 2019)."""

from typing import Any, Dict, List, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import collective_name
from gradwire.compression import arguments
from gradwire.compression.compressor import Compressor
from gradwire.compression.engine import state
from gradwire.compression.engine.transaction import (
    Transaction,
    current_or_own,
    key_of,
    slot_of,
    store,
)
from gradwire.compression.memories.powersgd import RANK, PowerSGDMemory, factor_elements
from gradwire.graphs import HOST


class PowerSGDCompressor(Compressor):
    """Sends two thin factors of each matrix, found by one step of power iteration.

    M is output channels (the last axis) by everything else. P is the ranks' sum of M Q, made
    orthonormal; Q becomes their mean of M' P; and D = P Q'. Vectors travel whole, and so do
    matrices whose factors would be no smaller: their D is the mean.

    Args:
        momentum_factor: m = momentum_factor * m + D, and the result is D + m, so the optimizer
            needs no momentum. 0 turns that off: no m is kept, and the result is D.
        world_size: if given, building the graph fails unless this many ranks take part.
        seed: of the Gaussian that Q starts from.

    Attributes:
        q_memory: joins it to its `PowerSGDMemory`, which sets the rank. Each Q is kept with the
            rest of the rank's state, and not in here.
    """

    usual_memory = "powersgd"
    _sums_by_itself = True

    def __init__(
        self, momentum_factor: float = 0.9, world_size: Optional[int] = None, *, seed: int = 0
    ) -> None:
        super().__init__()
        self.momentum_factor = arguments.number(
            "momentum_factor", momentum_factor, "at least 0 and below 1", lambda x: 0 <= x < 1
        )
        self.world_size = world_size
        self.seed = arguments.whole("seed", seed, 0, 2**63 - 1)
        self.q_memory: Dict[str, Any] = {}

    def compress(self, tensor: tf.Tensor, name: str = "") -> Tuple[Sequence[tf.Tensor], Any]:
        """Both sums happen in here, as in GRACE. The payload is empty, and the context is D."""
        tensor = tf.convert_to_tensor(tensor)
        with current_or_own("compress") as (transaction, is_own):
            wide, keys = [tf.cast(tensor, tf.float32)], [transaction.key_of_use(self, name)]
            deltas, finite = self._approximate(wide, keys, transaction)
        transaction.agreed_flags.append(finite)
        if is_own:
            deltas, _ = state.commit(transaction.slots, [finite], deltas)
        return [], tf.cast(deltas[0], tensor.dtype.base_dtype)

    def decompress(self, tensors: Sequence[tf.Tensor], ctx: Any) -> tf.Tensor:
        """D, without the momentum, which must stay out of the residual."""
        return ctx

    @property
    def _rank(self) -> int:
        return int(self.q_memory.get(RANK, 1))

    def _own_memory(self) -> PowerSGDMemory:
        return PowerSGDMemory(self.q_memory, self._rank)

    def _takes(self, dtype: tf.DType) -> bool:
        return bool(dtype.is_floating)

    def _planned_bytes(self, shape: tf.TensorShape) -> int:
        return 4 * sum(self._factor_sizes(shape) or ())

    def _factor_sizes(self, shape: tf.TensorShape) -> Optional[Tuple[int, int]]:
        """The elements that a tensor adds to the sums of P and of Q, if its shape is known."""
        if not shape.is_fully_defined():
            return None
        size, channels = shape.num_elements(), max([1, *shape.as_list()[-1:]])
        if factor_elements(size, channels, self._rank) >= size:
            return size, 0
        return self._rank * channels, self._rank * size // channels

    def _finish(self, result: tf.Tensor, name: str, transaction: Transaction) -> tf.Tensor:
        wide = tf.cast(result, tf.float32)
        if self.momentum_factor:
            slot = slot_of(self, key_of(name), "momentum")
            momentum = self.momentum_factor * state.read(slot, wide) + wide
            with tf.control_dependencies([store({slot: momentum})]):
                wide = wide + momentum
        return wide * self._mean_to_result(transaction)

    def _mean_to_result(self, transaction: Transaction) -> int:
        """The state follows the mean, also where the sum is asked for."""
        return transaction.group.size // transaction.divisor(self.average)

    def _exchange_bucket(
        self, tensors: List[tf.Tensor], keys: List[str], transaction: Transaction, **feedback: Any
    ) -> Tuple[List[tf.Tensor], tf.Tensor]:
        momenta = transaction.staged_slots(self, keys, "momentum") if self.momentum_factor else []
        factor = transaction.options.postscale * self._mean_to_result(transaction)
        return self._approximate(tensors, keys, transaction, momenta, factor, **feedback)

    def _approximate(
        self,
        tensors: List[tf.Tensor],
        keys: List[str],
        transaction: Transaction,
        momenta: Sequence[str] = (),
        factor: Any = 1.0,
        gamma: Any = 1.0,
        residuals: Sequence[str] = (),
    ) -> Tuple[List[tf.Tensor], tf.Tensor]:
        """The results, and whether they are finite. The ops are in cc_ops/ops/powersgd_ops.cc."""
        sizes = [self._factor_sizes(tensor.shape) for tensor in tensors]

        def summed(factors: tf.Tensor, which: str) -> tf.Tensor:
            if None not in sizes:  # The general path plans its traffic from the payloads' shapes.
                factors.set_shape([sum(size[which == "Q"] for size in sizes if size)])
            transaction.payloads.append(factors)
            return transaction.sum(factors, collective_name(*keys, which))

        ops = cc_ops.load()
        shared = {"rank": self._rank, "residuals": residuals}
        warm_starts = transaction.staged_slots(self, keys, "q")
        with tf.device(HOST):
            p = ops.gradwire_low_rank_project(
                tensors, gamma, warm_starts=warm_starts, seed=self.seed, **shared
            )
            p, q = ops.gradwire_low_rank_refine(tensors, summed(p, "P"), **shared)
            results, finite = ops.gradwire_low_rank_expand(
                tensors,
                p,
                summed(q, "Q") if any(size is None or size[1] for size in sizes) else q,
                factor,
                warm_starts=warm_starts,
                momenta=momenta,
                momentum=self.momentum_factor,
                ranks=transaction.group.size,
                **shared,
            )
        return list(results), finite
