"""KungFu's optimizers. docs/updates.md gives their rules.

Each takes a `tf.train` or a `tf.keras` optimizer and returns one of the same kind, which
communicates in `apply_gradients`. That also has `distributed_initializer()` and `traffic`.

The kind is recognised, so `with_keras` has no effect. Nor have the arguments that choose KungFu's
transport: `nccl`, `nccl_fusion`, `hierarchical_nccl`, `monitor` and `fuse_requests`.
"""

from typing import Optional

from gradwire.compat import Optimizer
from gradwire.compression.communicators import Communicator
from gradwire.kungfu.cluster import start
from gradwire.optimizers.rules.monitors import NoiseScaleMonitor, VarianceMonitor
from gradwire.optimizers.rules.pair import PairAveraging
from gradwire.optimizers.rules.rule import Rule
from gradwire.optimizers.rules.synchronous import (
    AveragingThenSGD,
    SynchronousAveraging,
    SynchronousSGD,
)
from gradwire.optimizers.rules.wrappers import wrap
from gradwire.tensorflow.wrappers import check_grace

_ALPHA = 0.1


def SynchronousSGDOptimizer(
    optimizer: Optimizer,
    nccl: bool = False,
    nccl_fusion: bool = False,
    hierarchical_nccl: bool = False,
    monitor: bool = False,
    name: Optional[str] = None,
    use_locking: bool = False,
    with_keras: bool = False,
    *,
    grace: Optional[Communicator] = None,
) -> Optimizer:
    """Applies the ranks' mean gradient, which `grace` compresses."""
    check_grace(grace)
    return _distribute(optimizer, SynchronousSGD(grace), name, use_locking)


def SynchronousAveragingOptimizer(
    optimizer: Optimizer,
    name: Optional[str] = None,
    alpha: float = _ALPHA,
    use_locking: bool = False,
    with_keras: bool = False,
    *,
    every: int = 1,
    grace: Optional[Communicator] = None,
) -> Optimizer:
    """Moves the weights by `alpha` towards the ranks' mean, and applies the local gradient.

    Args:
        every: the ranks average in steps 0, `every`, 2 `every`, ..., and work alone between.
        grace: compresses the weights' change since the last model that the ranks agreed on.
    """
    check_grace(grace)
    return _distribute(optimizer, SynchronousAveraging(alpha, every, grace), name, use_locking)


def SyncModelAveragingSGDOptimizer(
    optimizer: Optimizer,
    name: Optional[str] = None,
    use_locking: bool = False,
    *,
    every: int = 1,
    grace: Optional[Communicator] = None,
) -> Optimizer:
    """`SynchronousAveragingOptimizer` with `alpha=1`."""
    return SynchronousAveragingOptimizer(optimizer, name, 1, use_locking, every=every, grace=grace)


def PairAveragingOptimizer(
    optimizer: Optimizer,
    fuse_requests: bool = True,
    fused_model_name: Optional[str] = None,
    name: Optional[str] = None,
    use_locking: bool = False,
    with_keras: bool = False,
    *,
    seed: int = 0,
) -> Optimizer:
    """Averages the weights with a random peer's, and applies the local gradient. No rank waits.

    Args:
        fused_model_name: ranks exchange models that have the same name and the same variables.
        seed: with the rank and the count of its steps, it decides the peer.
    """
    return _distribute(optimizer, PairAveraging(seed, fused_model_name or ""), name, use_locking)


def AdaptiveSGDOptimizer(
    optimizer: Optimizer,
    *ambiguous: object,
    interval: Optional[int] = None,
    change_step: Optional[int] = None,
    alpha: Optional[float] = None,
    name: Optional[str] = None,
    use_locking: bool = False,
    with_keras: bool = False,
    every: Optional[int] = None,
    grace: Optional[Communicator] = None,
    seed: int = 0,
) -> Optimizer:
    """KungFu has had two optimizers of this name. A keyword says which is meant.

    Args:
        interval: pair averaging, but steps 0, `interval`, ... take the mean of all ranks.
        change_step: synchronous averaging before this global step, and synchronous SGD from it on.
            It takes `alpha` (0.1), `every` (1) and `grace`.
    """
    if ambiguous or (interval is None) == (change_step is None):
        raise TypeError(
            "KungFu has had two AdaptiveSGDOptimizers, so name the second argument. Pass "
            "change_step=N for synchronous averaging until step N and synchronous SGD after it, or "
            "interval=N for pair averaging with a mean over all ranks every N steps."
        )
    if change_step is not None:
        alpha, every = _ALPHA if alpha is None else alpha, 1 if every is None else every
        check_grace(grace)
        rule = AveragingThenSGD(change_step, alpha, every, grace)
        return _distribute(optimizer, rule, name, use_locking)
    if (alpha, every, grace) != (None, None, None):
        raise TypeError("alpha, every and grace go with change_step, not with interval.")
    return _distribute(optimizer, PairAveraging(seed, interval=interval), name, use_locking)


def MonitorGradientNoiseScaleOptimizer(
    optimizer: Optimizer,
    device_batch_size: int,
    monitor_interval: int = 1,
    name: Optional[str] = None,
    use_locking: bool = False,
    alpha: float = 0.9,
    verbose: bool = False,
) -> Optimizer:
    """Synchronous SGD that estimates the gradient noise scale, on each rank from its own gradient.

    The result's `monitored` is the variable `kungfu_gradient_noise_scale`.
    """
    rule = NoiseScaleMonitor(device_batch_size, monitor_interval, alpha, verbose)
    return _distribute(optimizer, rule, name, use_locking)


def MonitorGradientVarianceOptimizer(
    optimizer: Optimizer,
    monitor_interval: int = 1,
    name: Optional[str] = None,
    use_locking: bool = False,
    *,
    verbose: bool = True,
) -> Optimizer:
    """Synchronous SGD that adds up, over the variables, the norm of the variance between ranks.

    The result's `monitored` is the variable `kungfu_gradient_variance`.
    """
    return _distribute(optimizer, VarianceMonitor(monitor_interval, verbose), name, use_locking)


def _distribute(
    optimizer: Optimizer, rule: Rule, name: Optional[str], use_locking: bool
) -> Optimizer:
    wrapped = wrap(optimizer, rule, name, use_locking)
    start()
    return wrapped
