"""Holds out each user's latest item, and numbers the users and items that are left."""

import hashlib
import json
from typing import List, NamedTuple, Sequence, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.ratings.table import Ratings


class RatingSplit(NamedTuple):
    user_ids: Sequence[str]
    """The original id of each number: by length and then code point, so digits go by value."""

    item_ids: Sequence[str]
    users: np.ndarray
    """With `items`, the distinct training pairs, sorted."""

    items: np.ndarray
    starts: np.ndarray
    """Where each user's training pairs start, and where the last user's end."""

    held_out: np.ndarray
    """One item for each user."""

    description: str
    skipped: Sequence[str]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.user_ids, self.item_ids]).encode())
        for values in (self.starts, self.items, self.held_out):
            digest.update(values.tobytes())
        return digest.hexdigest()


def leave_latest_out(ratings: Ratings, min_ratings: int) -> RatingSplit:
    """Of equal or absent times, the one further down the file is the later."""
    latest = _latest_items(ratings)
    counts = np.bincount(ratings.users, minlength=len(latest))
    is_earlier = ratings.items != latest[ratings.users]
    can_train = np.bincount(ratings.users[is_earlier], minlength=len(latest)) > 0
    is_kept = (counts >= min_ratings) & can_train
    if not is_kept.any():
        most = counts[can_train].max(initial=0)
        raise DataError(
            f"{ratings.origin}: no user has {min_ratings} ratings; the most is {most}. Lower the "
            f"limit, as with `--set min_ratings={max(2, min(most, 5))}`."
            if most
            else f"{ratings.origin}: no user has rated two items, one to learn and one to test."
        )
    rows = is_earlier & is_kept[ratings.users]
    is_rated = np.zeros(len(ratings.item_ids), bool)
    is_rated[ratings.items[rows]] = is_rated[latest[is_kept]] = True
    user_ids, user_numbers = _renumber(ratings.user_ids, is_kept)
    item_ids, item_numbers = _renumber(ratings.item_ids, is_rated)

    pairs = user_numbers[ratings.users[rows]] * len(item_ids)
    pairs += item_numbers[ratings.items[rows]]
    pairs = np.unique(pairs)
    users = (pairs // len(item_ids)).astype(np.int32)
    items = (pairs % len(item_ids)).astype(np.int32)
    starts = np.searchsorted(users, np.arange(len(user_ids) + 1, dtype=np.int32))
    held_out = np.empty(len(user_ids), np.int32)
    held_out[user_numbers[is_kept]] = item_numbers[latest[is_kept]]

    kept, is_rare = len(users) + len(user_ids), (counts > 0) & (counts < min_ratings)
    is_single = (counts >= min_ratings) & ~can_train
    events = {
        "bad line(s) skipped": len(ratings.skipped),
        "repeated pair(s) dropped": counts[is_kept].sum() - kept,
        f"user(s) with under {min_ratings} ratings dropped, with their "
        f"{counts[is_rare].sum():,} rating(s)": is_rare.sum(),
        f"user(s) of a single item dropped, with their {counts[is_single].sum():,} rating(s)": (
            is_single.sum()
        ),
        "item(s) dropped that only dropped users rated": (
            np.count_nonzero(np.bincount(ratings.items)) - len(item_ids)
        ),
        "user(s) rated every item, and so always count as hits": np.sum(
            np.diff(starts) == len(item_ids) - 1
        ),
    }
    parts = [
        f"{ratings.origin}: {kept:,} ratings of {len(item_ids):,} items by {len(user_ids):,} users",
        f"each user's {'last' if ratings.times is None else 'latest'} is held out",
        *ratings.notes,
        *(f"{count:,} {event}" for event, count in events.items() if count),
    ]
    return RatingSplit(
        user_ids, item_ids, users, items, starts, held_out, "; ".join(parts), ratings.skipped
    )


def _latest_items(ratings: Ratings) -> np.ndarray:
    if ratings.times is None:
        rows = np.arange(len(ratings.users))
    else:
        newest = np.full(len(ratings.user_ids), -np.inf)
        np.maximum.at(newest, ratings.users, ratings.times)
        rows = np.flatnonzero(ratings.times == newest[ratings.users])
    last_rows = np.zeros(len(ratings.user_ids), np.int64)
    np.maximum.at(last_rows, ratings.users[rows], rows)
    return ratings.items[last_rows]


def _renumber(ids: Sequence[str], is_kept: np.ndarray) -> Tuple[List[str], np.ndarray]:
    order = sorted(np.flatnonzero(is_kept).tolist(), key=lambda old: (len(ids[old]), ids[old]))
    numbers = np.full(len(ids), -1, np.int64)
    numbers[order] = np.arange(len(order))
    return [ids[old] for old in order], numbers
