"""Split ratings as the shared loop sees them: examples, held-out ranks and recommendations."""

import functools
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Sequence

import numpy as np

from gradwire.estimators import prediction_table
from gradwire.estimators.task import Params, Picture, Predictor, Score, TaskData
from gradwire.pipelines.ratings.negatives import TrainingPairs, evaluation_candidates
from gradwire.pipelines.ratings.split import RatingSplit

COLUMNS = ("user", "rank", "item", "score")

_PAIRS_PER_CALL = 2**15


class RatingData(TaskData):
    def __init__(self, split: RatingSplit, params: Params) -> None:
        self._split, self._top_k = split, params["top_k"]
        self.description, self.skipped = split.description, split.skipped
        self.fingerprint = split.fingerprint()
        self.training = TrainingPairs(split, params["train_negatives"])
        self.num_held_out = len(split.user_ids)
        self._candidates = evaluation_candidates(split, params["eval_negatives"])
        self._popularity = np.bincount(split.items, minlength=len(split.item_ids))
        self.chunk_size = max(1, _PAIRS_PER_CALL // self._candidates.shape[1])
        self.derived_params = {
            "num_users": len(split.user_ids),
            "num_items": len(split.item_ids),
            "ratings_fingerprint": self.fingerprint,
        }

    def score_chunk(self, indices: range, predictor: Predictor) -> Sequence[Score]:
        items = self._candidates[indices]
        users = np.repeat(indices, items.shape[1])
        logits = _logits(predictor, users, items.ravel()).reshape(items.shape)
        ranks = zip(positive_ranks(logits, items), positive_ranks(self._popularity[items], items))
        return [{"rank": rank, "popularity_rank": baseline} for rank, baseline in ranks]

    def metrics(self, scores: Sequence[Score]) -> Dict[str, Optional[float]]:
        # None becomes NaN, which is not below K.
        ranks = np.array([(one["rank"], one["popularity_rank"]) for one in scores], float)
        hits = np.nan_to_num(ranks, nan=np.inf) < self._top_k
        return {
            "hit_rate": float(hits[:, 0].mean()),
            "ndcg": float(np.sum(1 / np.log2(ranks[hits[:, 0], 0] + 2)) / len(ranks)),
            "popularity_hit_rate": float(hits[:, 1].mean()),
        }

    def pictures(self, scores: Sequence[Score], predictor: Predictor) -> List[Picture]:
        return []

    def prediction_jobs(self, out: Path) -> Sequence[Callable[[Predictor], Any]]:
        prediction_table.require_replaceable(out, COLUMNS)
        return [functools.partial(self._recommend, user) for user in range(self.num_held_out)]

    def _recommend(self, user: int, predictor: Predictor) -> List[prediction_table.Row]:
        split = self._split
        unseen = np.delete(np.arange(len(split.item_ids)), split.rated_by(user))
        if not len(unseen):
            return []
        logits = _logits(predictor, np.full(len(unseen), user), unseen)
        best = np.argsort(-logits, kind="stable")[: self._top_k]
        return [
            (split.user_ids[user], rank, split.item_ids[unseen[at]], round(float(logits[at]), 6))
            for rank, at in enumerate(best, 1)
        ]


def positive_ranks(scores: np.ndarray, items: np.ndarray) -> List[Optional[int]]:
    """How many other distinct items score at least what the last of a row does. None with a NaN."""
    order = np.argsort(items, axis=1, kind="stable")
    by_item = np.take_along_axis(items, order, 1)
    is_last_copy = np.diff(by_item, axis=1, append=-1) != 0
    with np.errstate(invalid="ignore"):
        is_ahead = np.take_along_axis(scores, order, 1) >= scores[:, -1:]
    ranks = np.sum(is_last_copy & is_ahead, 1) - 1  # The positive has counted itself.
    return [None if nan else int(rank) for rank, nan in zip(ranks, np.isnan(scores).any(1))]


def _logits(predictor: Predictor, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    pairs = np.stack([users, items], 1).astype(np.int32)
    pieces = np.split(pairs, range(_PAIRS_PER_CALL, len(pairs), _PAIRS_PER_CALL))
    return np.concatenate([predictor(piece)["logits"] for piece in pieces])
