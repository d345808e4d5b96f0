"""Ratings as they were read, before anything is dropped."""

import unicodedata
from typing import Any, NamedTuple, Optional, Sequence

import numpy as np

from gradwire.lazy import import_needed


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
