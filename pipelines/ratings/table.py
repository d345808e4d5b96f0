"""Ratings as they were read or generated, before anything is dropped."""

import unicodedata
from typing import Any, NamedTuple, Optional, Sequence

import numpy as np

from gradwire.lazy import import_needed

_GENRES = 40
_TASTES_PER_USER = 2
_RATINGS_PER_USER = 50
_STRAY_SHARE = 0.1


class Ratings(NamedTuple):
    """One entry in each array for each rating, in the file's order. Its value does not matter."""

    origin: str
    user_ids: Sequence[str]
    item_ids: Sequence[str]
    users: np.ndarray
    """Positions in `user_ids`."""

    items: np.ndarray
    times: Optional[np.ndarray]
    """Only their order has a meaning."""

    notes: Sequence[str] = ()
    """What the user should know about how the file was read."""

    skipped: Sequence[str] = ()


def one_spelling(text: str) -> str:
    """For ids that look alike: accents have two forms, and so do spaces."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ")


def import_pandas() -> Any:
    return import_needed("pandas", "Reading ratings")


def generated_ratings(num_users: int, num_items: int) -> Ratings:
    """Item i has the genre i mod 40. A user likes two genres, and seldom rates outside them.

    All items are equally popular.
    """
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
