"""Brings the compute ranks' results together, for evaluation and for ensembles.

All compute ranks call each function, in one order, and all get the result.
"""

from gradwire.gathering.auc import evaluate_thresholded, evaluate_wilcoxon, wilcoxon_auc
from gradwire.gathering.members import (
    hvd_gather_parameters_gradients,
    hvd_gather_scores,
    majority_vote,
)
from gradwire.gathering.neighbours import FeatureBank
from gradwire.gathering.shards import map_sharded, shard, unshard
from gradwire.gathering.tensors import all_gather
from gradwire.gathering.values import allgather_array, allgather_object, allgather_strings

__all__ = [
    "FeatureBank",
    "all_gather",
    "allgather_array",
    "allgather_object",
    "allgather_strings",
    "evaluate_thresholded",
    "evaluate_wilcoxon",
    "hvd_gather_parameters_gradients",
    "hvd_gather_scores",
    "majority_vote",
    "map_sharded",
    "shard",
    "unshard",
    "wilcoxon_auc",
]
