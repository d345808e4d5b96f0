"""PowerSGD's codec. Its ops are in cc_ops/ops/powersgd_ops.cc."""

from dataclasses import dataclass
from typing import List, Optional, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import collective_name
from gradwire.compression.engine.codecs import (
    EXACT,
    Bucket,
    ByteCodec,
    Codec,
    StateAttrs,
    momentum_attrs,
)
from gradwire.compression.engine.transaction import Factor, Finished, Transaction, slot_of
from gradwire.graphs import HOST

Count = Union[int, tf.Tensor]


def factor_elements(size: Count, channels: Count, rank: int) -> Count:
    """Those of P and Q together. `channels` is at least 1."""
    return rank * (size // channels + channels)


@dataclass(frozen=True)
class LowRankCodec(Codec):
    """Its second payload is computed from the sum of the first, so payloads can only be summed."""

    owner: object
    rank: int
    momentum: float
    seed: int
    averages: bool

    @property
    def is_summable(self) -> bool:
        return True

    def planned_bytes(self, shape: tf.TensorShape) -> int:
        return 4 * sum(self._factor_sizes(shape) or ())

    def allreduce(self, bucket: Bucket, transaction: Transaction) -> Finished:
        keys = bucket.keys
        momenta = transaction.staged_slots(self.owner, keys, "momentum") if self.momentum else []
        factor = transaction.options.postscale * self.mean_to_result(transaction)
        return self.approximate(bucket, transaction, momenta, factor)

    def for_rows(self, keys: List[str], transaction: Transaction) -> Tuple[ByteCodec, StateAttrs]:
        """Ranks could only share factors of the whole table, so it keeps just its momentum."""
        for key in keys:
            slot_of(self.owner, key, "q")  # A checkpoint from `sparse_as_dense` has one.
        return EXACT, momentum_attrs(self.owner, self.momentum or None, keys, transaction)

    def mean_to_result(self, transaction: Transaction) -> int:
        """The state follows the mean, also where the sum is asked for."""
        return transaction.group.size // transaction.divisor(self.averages)

    def approximate(
        self,
        bucket: Bucket,
        transaction: Transaction,
        momenta: Sequence[str] = (),
        factor: Factor = 1.0,
    ) -> Finished:
        """The low-rank mean of each tensor, through any momentum and times `factor`."""
        tensors, keys = bucket.tensors, bucket.keys
        sizes = [self._factor_sizes(tensor.shape) for tensor in tensors]

        def summed(factors: tf.Tensor, which: str) -> tf.Tensor:
            if None not in sizes:  # The per-tensor path plans its traffic from payloads' shapes.
                factors.set_shape([sum(size[which == "Q"] for size in sizes if size)])
            transaction.payloads.append(factors)
            return transaction.sum(factors, collective_name(*keys, which))

        ops = cc_ops.load()
        shared = {"rank": self.rank, "residuals": bucket.state.get("residuals", [])}
        warm_starts = transaction.staged_slots(self.owner, keys, "q")
        with tf.device(HOST):
            p = ops.gradwire_low_rank_project(
                tensors, bucket.gamma, warm_starts=warm_starts, seed=self.seed, **shared
            )
            p, q = ops.gradwire_low_rank_refine(tensors, summed(p, "P"), **shared)
            results, finite = ops.gradwire_low_rank_expand(
                tensors,
                p,
                summed(q, "Q") if any(size is None or size[1] for size in sizes) else q,
                factor,
                warm_starts=warm_starts,
                momenta=momenta,
                momentum=self.momentum,
                ranks=transaction.group.size,
                **shared,
            )
        return list(results), finite

    def _factor_sizes(self, shape: tf.TensorShape) -> Optional[Tuple[int, int]]:
        """The elements that a tensor adds to the sums of P and of Q, if its shape is known."""
        if not shape.is_fully_defined():
            return None
        size, channels = shape.num_elements(), max([1, *shape.as_list()[-1:]])
        if factor_elements(size, channels, self.rank) >= size:
            return size, 0
        return self.rank * channels, self.rank * size // channels
