"""PowerSGD (Vogels et al. 2019)."""

from typing import Dict, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.compression.compressor import Compressor
from gradwire.compression.engine import state
from gradwire.compression.engine.codecs import Bucket
from gradwire.compression.engine.low_rank import LowRankCodec
from gradwire.compression.engine.plan import fusable
from gradwire.compression.engine.transaction import (
    Transaction,
    current_or_own,
    key_of,
    slot_of,
    store,
)

RANK = "compress_rank"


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

    def __init__(
        self, momentum_factor: float = 0.9, world_size: Optional[int] = None, *, seed: int = 0
    ) -> None:
        super().__init__()
        self.momentum_factor = arguments.decay("momentum_factor", momentum_factor)
        self.world_size = world_size
        self.seed = arguments.whole("seed", seed, 0, 2**63 - 1)
        self.q_memory: Dict[str, int] = {}

    @fusable
    def compress(self, tensor: tf.Tensor, name: str = "") -> Tuple[Sequence[tf.Tensor], tf.Tensor]:
        """Both sums happen in here, as in GRACE. The payload is empty, and the context is D."""
        tensor = tf.convert_to_tensor(tensor)
        with current_or_own("compress") as (transaction, is_own):
            wide, keys = [tf.cast(tensor, tf.float32)], [transaction.key_of_use(self, name)]
            deltas, finite = self.fused_codec().approximate(
                Bucket(wide, keys, 1.0, {}), transaction
            )
        transaction.agreed_flags.append(finite)
        if is_own:
            deltas, _ = state.commit(transaction.slots, [finite], deltas)
        return [], tf.cast(deltas[0], tensor.dtype.base_dtype)

    @fusable
    def decompress(self, tensors: Sequence[tf.Tensor], ctx: tf.Tensor) -> tf.Tensor:
        """D, without the momentum, which must stay out of the residual."""
        return ctx

    def fused_codec(self) -> LowRankCodec:
        rank = int(self.q_memory.get(RANK, 1))
        return LowRankCodec(self, rank, self.momentum_factor, self.seed, self.average)

    def finish_step(self, result: tf.Tensor, name: str, transaction: Transaction) -> tf.Tensor:
        wide = tf.cast(result, tf.float32)
        if self.momentum_factor:
            slot = slot_of(self, key_of(name), "momentum")
            momentum = self.momentum_factor * state.read(slot, wide) + wide
            with tf.control_dependencies([store({slot: momentum})]):
                wide = wide + momentum
        return wide * self.fused_codec().mean_to_result(transaction)
