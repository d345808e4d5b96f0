"""KungFu's optimizers and functions, on Horovod and MPI. Each starts Horovod if need be.

optimizer = kungfu.PairAveragingOptimizer(tf.train.AdamOptimizer())
"""

# ruff: noqa: E402 - an unsupported stack is refused before it is imported.
from gradwire.runtime import check_stack

check_stack()

from gradwire.checkpoints.resizing import get_init_checkpoint, resize_cluster
from gradwire.kungfu.cluster import (
    current_cluster_size,
    current_local_rank,
    current_local_size,
    current_rank,
    run_barrier,
)
from gradwire.kungfu.ops import all_reduce, barrier, broadcast, global_noise_scale, group_all_reduce
from gradwire.kungfu.optimizers import (
    AdaptiveSGDOptimizer,
    MonitorGradientNoiseScaleOptimizer,
    MonitorGradientVarianceOptimizer,
    PairAveragingOptimizer,
    SynchronousAveragingOptimizer,
    SynchronousSGDOptimizer,
    SyncModelAveragingSGDOptimizer,
)
from gradwire.kungfu.variables import (
    AdaSGDHook,
    BroadcastGlobalVariablesCallback,
    BroadcastGlobalVariablesHook,
    BroadcastGlobalVariablesOp,
    broadcast_variables,
    mean_model,
)

__all__ = [
    "AdaSGDHook",
    "AdaptiveSGDOptimizer",
    "BroadcastGlobalVariablesCallback",
    "BroadcastGlobalVariablesHook",
    "BroadcastGlobalVariablesOp",
    "MonitorGradientNoiseScaleOptimizer",
    "MonitorGradientVarianceOptimizer",
    "PairAveragingOptimizer",
    "SyncModelAveragingSGDOptimizer",
    "SynchronousAveragingOptimizer",
    "SynchronousSGDOptimizer",
    "all_reduce",
    "barrier",
    "broadcast",
    "broadcast_variables",
    "current_cluster_size",
    "current_local_rank",
    "current_local_size",
    "current_rank",
    "get_init_checkpoint",
    "global_noise_scale",
    "group_all_reduce",
    "mean_model",
    "resize_cluster",
    "run_barrier",
]
