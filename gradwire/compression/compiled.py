"""The base classes of the built-in compressors, whose work is done by cc_ops/codecs."""

import hashlib
import warnings
import weakref
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.compression import arguments
from gradwire.compression.compressor import Compressor
from gradwire.compression.engine import state
from gradwire.compression.engine.transaction import Transaction, current_or_own
from gradwire.errors import GradwireWarning
from gradwire.graphs import HOST, all_finite

Ratio = Union[float, tf.Tensor, Callable[[tf.Tensor], Any]]

# The shares that DGC sends while it warms up (Lin et al. 2018).
_WARM_UP_RATIOS = (0.25, 0.0625, 0.015625, 0.004)


class Encoding(NamedTuple):
    """The op inputs that a decoder must have as its encoder had them."""

    params: tf.Tensor
    streams: tf.Tensor


class CompiledCompressor(Compressor):
    """A compressor with a codec.

    With a built-in memory and communicator, whole buckets go through the codec, and `compress` and
    `decompress` are not called. They run the same kernels on one tensor, to mix with users' parts.
    """

    _codec = ""
    """Its name in cc_ops/codecs/registry.cc."""
    _kind = "plain"
    """How it treats the rows of a table: `CodecKind` in cc_ops/kernels/rows.h."""
    _summable_as: Optional[tf.DType] = None
    """The type in which payloads can be added up, if they can."""
    _randomness: Optional[str] = None
    """Whether each rank has its "own" random numbers, or all have "shared" ones."""

    seed = 0

    def __init__(self, average: bool = True) -> None:
        super().__init__(average, tensors_size_are_same=self._summable_as is not None)

    def _params(self) -> Tuple[float, ...]:
        """The codec's parameters, at the end of any schedule."""
        return ()

    def _scheduled_params(self, step: Callable[[], tf.Tensor]) -> Sequence[Any]:
        return self._params()

    def _own_state(self, keys: Sequence[str], transaction: Transaction) -> Any:
        """Attributes of the encoder, for state that belongs to the compressor."""
        return {}

    def _result_factor(self) -> float:
        """What `aggregate` multiplies its sum by."""
        return 1.0

    def _takes(self, dtype: tf.DType) -> bool:
        """Whether this type goes through the codec, as float32, or is sent as it is."""
        return bool(dtype.is_floating)

    def _planned_bytes(self, shape: tf.TensorShape) -> int:
        return cc_ops.expected_bytes(self._codec, self._params(), shape.num_elements() or 0)

    def _encoding(
        self, tensors: Sequence[tf.Tensor], keys: Sequence[str], transaction: Transaction
    ) -> Encoding:
        params = self._scheduled_params(lambda: transaction.step(keys[0], tensors[0]))
        with tf.device(HOST):
            params = tf.convert_to_tensor(params, tf.float64)
            return Encoding(params, self._streams(tensors, keys, transaction))

    def _scaling(self, transaction: Transaction) -> Dict[str, Any]:
        """The decoder's arguments that turn the ranks' sum into the result."""
        return {
            "divisor": transaction.divisor(self.average),
            "factor": transaction.options.postscale * self._result_factor(),
        }

    def _encode(
        self,
        tensors: Sequence[tf.Tensor],
        keys: Sequence[str],
        wire: tf.DType,
        transaction: Transaction,
        **feedback: Any,
    ) -> Tuple[tf.Tensor, Encoding]:
        encoding = self._encoding(tensors, keys, transaction)
        with tf.device(HOST):
            options = {**feedback, **self._own_state(keys, transaction)}
            encode = cc_ops.load().gradwire_encode
            return encode(tensors, *encoding, codec=self._codec, wire=wire, **options), encoding

    def _decode(
        self, like: Sequence[tf.Tensor], encoding: Encoding, payloads: tf.Tensor, **options: Any
    ) -> Tuple[List[tf.Tensor], tf.Tensor]:
        with tf.device(HOST):
            decode = cc_ops.load().gradwire_decode
            results, finite = decode(like, *encoding, payloads, codec=self._codec, **options)
        return results, finite

    def _streams(
        self, tensors: Sequence[tf.Tensor], keys: Sequence[str], transaction: Transaction
    ) -> tf.Tensor:
        if self._randomness is None:
            return tf.zeros([0], tf.int64)
        rank = transaction.group.rank if self._randomness == "own" else -1
        digests = [hashlib.sha256(f"{self.seed} {rank} {key}".encode()).digest() for key in keys]
        salts = [int.from_bytes(digest[:7], "little") for digest in digests]
        return state.count(transaction.staged_slots(self, keys, "draws"), salts, tensors[0])[1]

    def compress(self, tensor: tf.Tensor, name: str = "") -> Tuple[Sequence[tf.Tensor], Any]:
        tensor = tf.convert_to_tensor(tensor)
        if not self._takes(tensor.dtype):
            return [tensor], None
        wide, wire = tf.cast(tensor, tf.float32), self._summable_as or tf.uint8
        with current_or_own("compress") as (transaction, is_own):
            keys = [transaction.key_of_use(self, name)]
            payload, encoding = self._encode([wide], keys, wire, transaction, gamma=1.0)
        if is_own and transaction.slots:
            with tf.control_dependencies([payload]):
                _, committed = state.commit(transaction.slots, [all_finite([wide])])
            with tf.control_dependencies([committed]):
                payload = tf.identity(payload)
        return [payload], (tensor, encoding)

    def decompress(self, tensors: Sequence[tf.Tensor], ctx: Any) -> tf.Tensor:
        (payload,) = tensors
        if ctx is None:
            return payload
        like, encoding = ctx
        (result,), _ = self._decode([tf.cast(like, tf.float32)], encoding, payload, factor=1.0)
        return tf.cast(result, like.dtype.base_dtype)


class RatioCompressor(CompiledCompressor):
    """A sparsifier that sends a share of each tensor.

    Args:
        compress_ratio: the share: a number, a scalar tensor, or a function from the step to one.
        ratio_warmup_steps: for this many steps, send DGC's shares first: 25%, 6.25%, 1.5625% and
            0.4%, a quarter of the time each, but never less than `compress_ratio`.
    """

    _kind = "share"
    usual_memory = "residual"

    def __init__(self, compress_ratio: Ratio = 0.01, *, ratio_warmup_steps: int = 0) -> None:
        super().__init__()
        self.compress_ratio = compress_ratio
        self.ratio_warmup_steps = arguments.whole("ratio_warmup_steps", ratio_warmup_steps, 0)

    @property
    def compress_ratio(self) -> Ratio:
        return self._ratio

    @compress_ratio.setter
    def compress_ratio(self, ratio: Ratio) -> None:
        is_fixed = not callable(ratio) and not tf.is_tensor(ratio)
        self._ratio = arguments.ratio("compress_ratio", ratio) if is_fixed else ratio
        if self in _IN_A_GRAPH and _IN_A_GRAPH[self]() is not None:
            warnings.warn(
                "compress_ratio was changed after a graph was built with it, and that graph keeps "
                "the old one. For a schedule, pass a function of the step, or ratio_warmup_steps.",
                GradwireWarning,
                stacklevel=2,
            )

    def _params(self) -> Tuple[float, ...]:
        # Where a schedule ends is not known, so planning assumes the least.
        return (self._ratio if isinstance(self._ratio, float) else 1e-12,)

    def _scheduled_params(self, step: Callable[[], tf.Tensor]) -> Sequence[Any]:
        _IN_A_GRAPH[self] = weakref.ref(tf.get_default_graph())
        ratio = self._ratio(step()) if callable(self._ratio) else self._ratio
        ratio = tf.cast(tf.convert_to_tensor(ratio, dtype_hint=tf.float64), tf.float64)
        if self.ratio_warmup_steps:
            stages = len(_WARM_UP_RATIOS)
            stage = tf.minimum(stages * step() // self.ratio_warmup_steps, stages)
            ratio = tf.maximum(ratio, tf.constant([*_WARM_UP_RATIOS, 0], tf.float64)[stage])
        return [tf.reshape(ratio, [])]


# Kept apart from the compressors, so that a copy of one counts as unused.
_IN_A_GRAPH: "weakref.WeakKeyDictionary[RatioCompressor, Any]" = weakref.WeakKeyDictionary()
