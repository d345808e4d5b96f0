"""Brings the compute ranks' results together, for evaluation and for ensembles.

All compute ranks call each function, in one order, and all get the result.
"""

from gradwire.lazy import exports

__all__, __getattr__ = exports(
    __name__,
    {
        ".auc": ["evaluate_thresholded", "evaluate_wilcoxon", "wilcoxon_auc"],
        ".members": ["hvd_gather_parameters_gradients", "hvd_gather_scores", "majority_vote"],
        ".neighbours": ["FeatureBank"],
        ".shards": ["map_sharded", "shard", "unshard"],
        ".tensors": ["all_gather"],
        ".values": ["allgather_array", "allgather_object", "allgather_strings"],
    },
)
