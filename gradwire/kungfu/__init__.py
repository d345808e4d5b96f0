"""KungFu's optimizers and functions, on Horovod and MPI. Each starts Horovod if need be.

optimizer = kungfu.PairAveragingOptimizer(tf.train.AdamOptimizer())
"""

from gradwire.lazy import exports
from gradwire.runtime import check_stack

check_stack()

__all__, __getattr__ = exports(
    __name__,
    {
        "..checkpoints.resizing": ["get_init_checkpoint", "resize_cluster"],
        ".cluster": [
            "current_cluster_size",
            "current_local_rank",
            "current_local_size",
            "current_rank",
            "run_barrier",
        ],
        ".ops": ["all_reduce", "barrier", "broadcast", "global_noise_scale", "group_all_reduce"],
        ".optimizers": [
            "AdaptiveSGDOptimizer",
            "MonitorGradientNoiseScaleOptimizer",
            "MonitorGradientVarianceOptimizer",
            "PairAveragingOptimizer",
            "SynchronousAveragingOptimizer",
            "SynchronousSGDOptimizer",
            "SyncModelAveragingSGDOptimizer",
        ],
        ".variables": [
            "AdaSGDHook",
            "BroadcastGlobalVariablesCallback",
            "BroadcastGlobalVariablesHook",
            "BroadcastGlobalVariablesOp",
            "broadcast_variables",
            "mean_model",
        ],
    },
)
