"""The items that stand for what a user does not want, in training and in evaluation."""

from typing import Dict

import numpy as np

from gradwire.pipelines.ratings.split import RatingSplit
from gradwire.pipelines.source import BulkSource

_USERS_PER_DRAW = 4096


class TrainingPairs(BulkSource):
    """Each positive, followed by its negatives: uniform over all items, and new in each epoch."""

    def __init__(self, split: RatingSplit, negatives: int) -> None:
        self._split, self._group = split, 1 + negatives
        self.signature = {
            "user": (np.dtype(np.int32), ()),
            "item": (np.dtype(np.int32), ()),
            "label": (np.dtype(np.uint8), ()),
        }

    def __len__(self) -> int:
        return len(self._split.users) * self._group

    def load_many(self, indices: np.ndarray, seeds: np.ndarray) -> Dict[str, np.ndarray]:
        pairs, places = np.divmod(indices, self._group)
        drawn = (seeds % np.uint64(len(self._split.item_ids))).astype(np.int32)
        return {
            "user": self._split.users[pairs],
            "item": np.where(places == 0, self._split.items[pairs], drawn),
            "label": (places == 0).astype(np.uint8),
        }


def evaluation_candidates(split: RatingSplit, negatives: int) -> np.ndarray:
    """A row for each user: negatives drawn with replacement, and then the held-out item.

    A negative is the k-th item outside the user's training items, for a uniform k. That equals
    drawing until one is accepted, and takes no longer for a user who has rated nearly everything.
    """
    random = np.random.RandomState(0)
    num_users, num_items = len(split.user_ids), len(split.item_ids)
    candidates = np.empty((num_users, negatives + 1), np.int32)
    candidates[:, -1] = split.held_out
    for first in range(0, num_users, _USERS_PER_DRAW):
        bounds = split.starts[first : first + _USERS_PER_DRAW + 1]
        counts, starts = np.diff(bounds), bounds[:-1] - bounds[0]
        # The offsets keep the users apart, so that one search serves them all.
        offsets = np.arange(len(counts)) * num_items
        rated = split.items[bounds[0] : bounds[-1]]
        unrated_below = rated - np.arange(len(rated)) + np.repeat(starts + offsets, counts)
        shares = random.random_sample((len(counts), negatives))
        k = (shares * (num_items - counts)[:, None]).astype(np.int64)
        passed = np.searchsorted(unrated_below, k + offsets[:, None], "right") - starts[:, None]
        candidates[first : first + len(counts), :-1] = k + passed
    return candidates
