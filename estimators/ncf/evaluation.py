"""Ranks each user's held-out item among negatives."""

from typing import Callable, List, Optional, Tuple

import numpy as np

from gradwire.pipelines.ratings.negatives import evaluation_candidates
from gradwire.pipelines.ratings.split import RatingSplit
from gradwire.training.task import Metrics, Outputs, TrainedModel

Predictor = Callable[[np.ndarray], Outputs]

_PAIRS_PER_CALL = 2**15


def rank(model: TrainedModel, split: RatingSplit, negatives: int, top_k: int) -> Metrics:
    candidates = evaluation_candidates(split, negatives)
    popularity = np.bincount(split.items, minlength=len(split.item_ids))

    def ranks_of(users: List[int]) -> List[Tuple[Optional[int], Optional[int]]]:
        items = candidates[users]
        logits = logits_of(model, np.repeat(users, items.shape[1]), items.ravel())
        own = positive_ranks(logits.reshape(items.shape), items)
        return list(zip(own, positive_ranks(popularity[items], items)))

    together = max(1, _PAIRS_PER_CALL // candidates.shape[1])
    # None becomes NaN, which is not below K.
    ranks = np.array(model.map_batches(int, ranks_of, range(len(candidates)), together), float)
    hits = np.nan_to_num(ranks, nan=np.inf) < top_k
    return {
        "hit_rate": float(hits[:, 0].mean()),
        "ndcg": float(np.sum(1 / np.log2(ranks[hits[:, 0], 0] + 2)) / len(ranks)),
        "popularity_hit_rate": float(hits[:, 1].mean()),
    }


def positive_ranks(scores: np.ndarray, items: np.ndarray) -> List[Optional[int]]:
    """How many other distinct items score at least what the last of a row does. None with a NaN."""
    order = np.argsort(items, axis=1, kind="stable")
    by_item = np.take_along_axis(items, order, 1)
    is_last_copy = np.diff(by_item, axis=1, append=-1) != 0
    with np.errstate(invalid="ignore"):
        is_ahead = np.take_along_axis(scores, order, 1) >= scores[:, -1:]
    ranks = np.sum(is_last_copy & is_ahead, 1) - 1  # The positive has counted itself.
    return [None if nan else int(rank) for rank, nan in zip(ranks, np.isnan(scores).any(1))]


def logits_of(predictor: Predictor, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    pairs = np.stack([users, items], 1).astype(np.int32)
    pieces = np.split(pairs, range(_PAIRS_PER_CALL, len(pairs), _PAIRS_PER_CALL))
    return np.concatenate([predictor(piece)["logits"] for piece in pieces])
