"""The base classes of the built-in compressors, whose work is done by cc_ops/codecs."""

import functools
import weakref
from dataclasses import replace
from typing import Callable, Dict, Mapping, Optional, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compression.compressor import Compressor
from gradwire.compression.engine import state
from gradwire.compression.engine.codecs import EXACT, Bucket, ByteCodec, Encoding
from gradwire.compression.engine.plan import fusable
from gradwire.compression.engine.transaction import Factor, current_or_own
from gradwire.errors import UsageError, warn
from gradwire.sparse import all_finite

Ratio = Union[float, tf.Tensor, Callable[[tf.Tensor], Factor]]
RatioByName = Union[str, Mapping[str, float]]
_Context = Optional[Tuple[tf.Tensor, Encoding]]

# The shares that DGC sends while it warms up (Lin et al. 2018).
_WARM_UP_RATIOS = (0.25, 0.0625, 0.015625, 0.004)


class CompiledCompressor(Compressor):
    """A compressor with a codec.

    With a built-in memory and communicator, whole buckets go through the codec, and `compress` and
    `decompress` are not called. They run the same kernels on one tensor, to mix with users' parts.
    """

    _codec: ByteCodec
    """What does not depend on the arguments."""

    seed = 0

    def __init__(self) -> None:
        super().__init__(self.average, tensors_size_are_same=self._codec.is_summable)

    def _params(self) -> Tuple[float, ...]:
        """The codec's parameters, at the end of any schedule."""
        return ()

    def fused_codec(self) -> ByteCodec:
        return replace(
            self._codec, owner=self, params=self._params(), seed=self.seed, averages=self.average
        )

    @fusable
    def compress(self, tensor: tf.Tensor, name: str = "") -> Tuple[Sequence[tf.Tensor], _Context]:
        tensor, codec = tf.convert_to_tensor(tensor), self.fused_codec().for_tensor(name)
        if not codec.takes(tensor.dtype):
            return [tensor], None
        wide, wire = tf.cast(tensor, tf.float32), codec.summable_as or tf.uint8
        with current_or_own("compress") as (transaction, is_own):
            bucket = Bucket([wide], [transaction.key_of_use(self, name)], 1.0, {})
            payload, encoding = codec.encode(bucket, wire, transaction)
        if is_own and transaction.slots:
            with tf.control_dependencies([payload]):
                _, committed = state.commit(transaction.slots, [all_finite([wide])])
            with tf.control_dependencies([committed]):
                payload = tf.identity(payload)
        return [payload], (tensor, encoding)

    @fusable
    def decompress(self, tensors: Sequence[tf.Tensor], ctx: _Context) -> tf.Tensor:
        (payload,) = tensors
        if ctx is None:
            return payload
        like, encoding = ctx
        (result,), _ = self._codec.decode([tf.cast(like, tf.float32)], encoding, payload)
        return tf.cast(result, like.dtype.base_dtype)


class NoneCompressor(CompiledCompressor):
    """Sends every tensor exactly, in its own type, with the same guard against overflow."""

    _codec = EXACT


class RatioCompressor(CompiledCompressor):
    """A sparsifier that sends a share of each tensor.

    Args:
        compress_ratio: the share: a number, a scalar tensor, or a function from the step to one.
        ratio_warmup_steps: for this many steps, send DGC's shares first: 25%, 6.25%, 1.5625% and
            0.4%, a quarter of the time each, but never less than `compress_ratio`.
        ratio_by_name: other shares for some tensors: a dict from regular expressions to numbers,
            or text such as "embedding=0.1,bias=1". The first that is found in a name counts.
    """

    usual_memory = "residual"

    def __init__(
        self,
        compress_ratio: Ratio = 0.01,
        *,
        ratio_warmup_steps: int = 0,
        ratio_by_name: RatioByName = "",
    ) -> None:
        super().__init__()
        self.ratio_by_name = _ratios_in(ratio_by_name)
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
            warn(
                "compress_ratio was changed after a graph was built with it, and that graph keeps "
                "the old one. For a schedule, pass a function of the step, or ratio_warmup_steps."
            )

    def _params(self) -> Tuple[float, ...]:
        # Where a schedule ends is not known, so planning assumes the least.
        return (self._ratio if isinstance(self._ratio, float) else 1e-12,)

    def fused_codec(self) -> ByteCodec:
        plain = replace(super().fused_codec(), kind="share")

        def at(ratio: Ratio) -> ByteCodec:
            params = (ratio,) if isinstance(ratio, float) else plain.params
            return replace(plain, params=params, schedule=functools.partial(self._schedule, ratio))

        by_name = tuple((pattern, at(ratio)) for pattern, ratio in self.ratio_by_name.items())
        return replace(at(self._ratio), by_name=by_name)

    def _schedule(self, given: Ratio, step: Callable[[], tf.Tensor]) -> Sequence[tf.Tensor]:
        _IN_A_GRAPH[self] = weakref.ref(tf.get_default_graph())
        ratio = given(step()) if callable(given) else given
        ratio = tf.cast(tf.convert_to_tensor(ratio, dtype_hint=tf.float64), tf.float64)
        if self.ratio_warmup_steps:
            stages = len(_WARM_UP_RATIOS)
            stage = tf.minimum(stages * step() // self.ratio_warmup_steps, stages)
            ratio = tf.maximum(ratio, tf.constant([*_WARM_UP_RATIOS, 0], tf.float64)[stage])
        return [tf.reshape(ratio, [])]


class RandomRatioCompressor(RatioCompressor):
    """One that draws its elements. `seed` must be the same on all ranks."""

    def __init__(
        self,
        compress_ratio: Ratio = 0.01,
        *,
        ratio_warmup_steps: int = 0,
        seed: int = 0,
        ratio_by_name: RatioByName = "",
    ) -> None:
        super().__init__(
            compress_ratio, ratio_warmup_steps=ratio_warmup_steps, ratio_by_name=ratio_by_name
        )
        self.seed = arguments.whole("seed", seed, 0)


def _ratios_in(given: RatioByName) -> Dict[str, float]:
    try:
        if isinstance(given, str):
            pairs = [part.rpartition("=") for part in given.split(",") if part.strip()]
            given = {pattern.strip(): float(ratio) for pattern, _, ratio in pairs}
        if len(arguments.patterns("ratio_by_name", list(given.keys()))) < len(given):
            raise ValueError
    except UsageError:
        raise
    except (ValueError, AttributeError):
        raise UsageError(
            f"ratio_by_name is {given!r}; write it like embedding=0.1,bias=1."
        ) from None
    return {key: arguments.ratio(f"ratio_by_name[{key!r}]", given[key]) for key in given}


# Kept apart from the compressors, so that a copy of one counts as unused.
_IN_A_GRAPH: "weakref.WeakKeyDictionary[RatioCompressor, weakref.ref[tf.Graph]]"
_IN_A_GRAPH = weakref.WeakKeyDictionary()
