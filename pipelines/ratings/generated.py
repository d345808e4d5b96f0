"""Generated ratings with planted tastes. All items are equally popular."""

import numpy as np

from gradwire.pipelines.ratings.table import Ratings

_GENRES = 40
_TASTES_PER_USER = 2
_RATINGS_PER_USER = 50
_STRAY_SHARE = 0.1


def generated_ratings(num_users: int, num_items: int) -> Ratings:
    """Item i has the genre i mod 40. A user likes two genres, and seldom rates outside them."""
    random = np.random.RandomState(0)
    users = np.repeat(np.arange(num_users, dtype=np.int32), _RATINGS_PER_USER)
    tastes = random.randint(_GENRES, size=(num_users, _TASTES_PER_USER))
    genres = tastes[users, random.randint(_TASTES_PER_USER, size=len(users))]
    liked = genres + _GENRES * random.randint(num_items // _GENRES, size=len(users))
    strays = random.randint(num_items, size=len(users))
    items = np.where(random.rand(len(users)) < _STRAY_SHARE, strays, liked).astype(np.int32)
    user_ids = [f"user-{number}" for number in range(num_users)]
    item_ids = [f"item-{number}" for number in range(num_items)]
    return Ratings("generated ratings with planted tastes", user_ids, item_ids, users, items, None)
