"""Ratings as they were read, before anything is dropped."""

import importlib
from typing import Any, NamedTuple, Optional, Sequence

import numpy as np

from gradwire.errors import SetupError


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


def import_pandas() -> Any:
    """A stack needs it only to read ratings."""
    try:
        return importlib.import_module("pandas")
    except ImportError as error:
        raise SetupError(
            f"Reading ratings needs pandas, which this Python cannot import ({error}). Install it "
            "with `python -m pip install pandas`."
        ) from None
