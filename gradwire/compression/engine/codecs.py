"""A compressor's and a memory's work on a bucket of tensors, by the kernels in cc_ops."""

import abc
import hashlib
import re
from dataclasses import dataclass
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import collective_name
from gradwire.compression.engine import state
from gradwire.compression.engine.transaction import Factor, Finished, Transaction, slot_of
from gradwire.graphs import HOST

StateAttrs = Dict[str, Union[float, List[str]]]
"""An op's attributes that name slots of the rank's state, and say how they decay."""
Clip = Callable[[List[tf.Tensor], Sequence[str], Transaction], List[tf.Tensor]]
Schedule = Callable[[Callable[[], tf.Tensor]], Sequence[Factor]]
"""Takes a function that gives the step, and returns a codec's parameters."""


class Bucket(NamedTuple):
    """Float32 tensors that are encoded together, each as it would be alone."""

    tensors: List[tf.Tensor]
    keys: List[str]
    gamma: Factor
    """What the encoder first multiplies the tensors by."""
    state: StateAttrs


class Feedback(NamedTuple):
    """What the encoder does for a memory: it encodes beta * residual + gamma * gradient."""

    owner: object
    """Of the state."""
    keeps_residual: bool = False
    beta: float = 1.0
    gamma: float = 1.0
    momentum: Optional[float] = None
    """If given, the gradient passes through a momentum, which is cleared where it is sent."""
    clip: Optional[Clip] = None
    subtracts_anchor: bool = False
    """Whether an anchor takes the residual's place. What is unsent is then staged beside it, and
    no commit adopts that."""

    def bucket(self, tensors: List[tf.Tensor], keys: List[str], transaction: Transaction) -> Bucket:
        gamma = transaction.options.prescale
        if self.gamma != 1:
            gamma = self.gamma * gamma
        if self.clip is not None:
            tensors, gamma = self.clip([gamma * each for each in tensors], keys, transaction), 1.0
        attrs: StateAttrs = {} if self.beta == 1 else {"beta": self.beta}
        if self.keeps_residual:
            attrs["residuals"] = transaction.staged_slots(self.owner, keys, "residual")
        if self.subtracts_anchor:
            attrs["residuals"] = [slot_of(self.owner, key, "anchor") for key in keys]
        attrs.update(momentum_attrs(self.owner, self.momentum, keys, transaction))
        return Bucket(tensors, keys, gamma, attrs)


def momentum_attrs(
    owner: object, momentum: Optional[float], keys: Sequence[str], transaction: Transaction
) -> StateAttrs:
    if momentum is None:
        return {}
    return {"momenta": transaction.staged_slots(owner, keys, "momentum"), "momentum": momentum}


class Codec(abc.ABC):
    """A compressor's kernels and settings. It is made anew for each exchange."""

    @property
    @abc.abstractmethod
    def is_summable(self) -> bool:
        """Whether the ranks' payloads can be added up."""

    def takes(self, dtype: tf.DType) -> bool:
        """Whether this type goes through the kernels, as float32."""
        return bool(dtype.is_floating)

    def for_tensor(self, name: str) -> "Codec":
        """Another one, if the tensor of this name has settings of its own."""
        return self

    @abc.abstractmethod
    def planned_bytes(self, shape: tf.TensorShape) -> int:
        """The size of one tensor's payload."""

    @abc.abstractmethod
    def allreduce(self, bucket: Bucket, transaction: Transaction) -> Finished:
        """Exchanges a bucket by summing payloads, if it `is_summable`."""

    @abc.abstractmethod
    def for_rows(self, keys: List[str], transaction: Transaction) -> Tuple["ByteCodec", StateAttrs]:
        """The codec for the rows of these embeddings, and any state of their decoder."""


class Encoding(NamedTuple):
    """The op inputs that a decoder must have as its encoder had them."""

    params: tf.Tensor
    streams: tf.Tensor


@dataclass(frozen=True)
class ByteCodec(Codec):
    """One of cc_ops/codecs. A rank's payload stands alone, so any transport can carry it."""

    name: str
    """In cc_ops/codecs/registry.cc."""
    owner: object = None
    """Of its state."""
    params: Tuple[float, ...] = ()
    """At the end of any schedule."""
    schedule: Optional[Schedule] = None
    kind: str = "plain"
    """How it treats the rows of a table: `CodecKind` in cc_ops/kernels/rows.h."""
    summable_as: Optional[tf.DType] = None
    """The type in which payloads can be added up, if they can."""
    randomness: Optional[str] = None
    """Whether each rank has its "own" random numbers, or all have "shared" ones."""
    seed: int = 0
    momentum: Optional[float] = None
    """If given, it encodes a momentum of its own."""
    averages: bool = True
    factor: float = 1.0
    """What the ranks' sum is multiplied by."""
    is_exact: bool = False
    """It then takes float32 only, and other types are sent as they are."""
    by_name: Tuple[Tuple[str, "ByteCodec"], ...] = ()
    """Regular expressions, each with the codec for the tensors whose name contains a match."""

    @property
    def is_summable(self) -> bool:
        return self.summable_as is not None

    def takes(self, dtype: tf.DType) -> bool:
        return bool(dtype.base_dtype == tf.float32 if self.is_exact else dtype.is_floating)

    def for_tensor(self, name: str) -> "ByteCodec":
        return next((own for pattern, own in self.by_name if re.search(pattern, name)), self)

    def planned_bytes(self, shape: tf.TensorShape) -> int:
        return cc_ops.expected_bytes(self.name, self.params, shape.num_elements() or 0)

    def allreduce(self, bucket: Bucket, transaction: Transaction) -> Finished:
        payload, encoding = self.encode(bucket, self.summable_as, transaction)
        transaction.payloads.append(payload)
        like, (divisor, factor) = [bucket.tensors], self.scaling(transaction)

        def decode(total: tf.Tensor, headroom: float) -> Finished:
            results, finite = self.decode(
                like.pop(), encoding, total, 1, divisor, factor * headroom
            )
            like.append(results)  # A decoder reuses the memory of tensors that nothing else needs.
            return results, finite

        return transaction.sum_and_finish(payload, collective_name(*bucket.keys), decode)

    def for_rows(self, keys: List[str], transaction: Transaction) -> Tuple["ByteCodec", StateAttrs]:
        return self, {}

    def encode(
        self, bucket: Bucket, wire: tf.DType, transaction: Transaction
    ) -> Tuple[tf.Tensor, Encoding]:
        encoding = self.encoding(bucket, transaction)
        attrs = self.encoder_attrs(bucket, transaction)
        with tf.device(HOST):
            encode = cc_ops.load().gradwire_encode
            payload = encode(bucket.tensors, *encoding, bucket.gamma, self.name, wire, **attrs)
        return payload, encoding

    def decode(
        self,
        like: Sequence[tf.Tensor],
        encoding: Encoding,
        payloads: tf.Tensor,
        count: int = 1,
        divisor: int = 1,
        factor: Factor = 1.0,
    ) -> Finished:
        """The sum of `count` payloads, over `divisor` and times `factor`."""
        with tf.device(HOST):
            results, finite = cc_ops.load().gradwire_decode(
                like, *encoding, payloads, factor, self.name, count=count, divisor=divisor
            )
        return results, finite

    def encoding(self, bucket: Bucket, transaction: Transaction) -> Encoding:
        params: Sequence[Factor] = self.params
        if self.schedule is not None:
            params = self.schedule(lambda: transaction.step(bucket.keys[0], bucket.tensors[0]))
        with tf.device(HOST):
            params = tf.convert_to_tensor(params, tf.float64)
            return Encoding(params, self._streams(bucket, transaction))

    def encoder_attrs(self, bucket: Bucket, transaction: Transaction) -> StateAttrs:
        """The memory's state, and the codec's own."""
        own = momentum_attrs(self.owner, self.momentum, bucket.keys, transaction)
        return {**bucket.state, **own}

    def scaling(self, transaction: Transaction) -> Tuple[int, Factor]:
        """The divisor and the factor that turn the ranks' sum into the result."""
        return transaction.divisor(self.averages), transaction.options.postscale * self.factor

    def _streams(self, bucket: Bucket, transaction: Transaction) -> tf.Tensor:
        keys = bucket.keys
        if self.kind == "vote":  # It draws nothing, and only looks at whether its stream is odd.
            return tf.constant(transaction.group.rank, tf.int64, [len(keys)])
        if self.randomness is None:
            return tf.zeros([0], tf.int64)
        rank = transaction.group.rank if self.randomness == "own" else -1
        digests = [hashlib.sha256(f"{self.seed} {rank} {key}".encode()).digest() for key in keys]
        salts = [int.from_bytes(digest[:7], "little") for digest in digests]
        slots = transaction.staged_slots(self.owner, keys, "draws")
        return state.count(slots, salts, bucket.tensors[0])[1]


EXACT = ByteCodec("none", summable_as=tf.float32, is_exact=True)
