"""What a recommender knows beside its weights: whose rows they are, and who has rated what."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Dict, NamedTuple, Optional, Sequence

import numpy as np

from gradwire.errors import DataError
from gradwire.files import MalformedFile, atomic_write
from gradwire.pipelines.ratings.split import RatingSplit

FILE_NAME = "ids.npz"
FORMAT_VERSION = 1


class Catalogue(NamedTuple):
    user_ids: Sequence[str]
    item_ids: Sequence[str]

    starts: np.ndarray
    """Where each user's items start in `rated`, and where the last user's end."""

    rated: np.ndarray
    """With those that were held out."""

    @classmethod
    def of(cls, split: RatingSplit) -> "Catalogue":
        rated = np.insert(split.items, split.starts[1:], split.held_out)
        return cls(
            split.user_ids, split.item_ids, split.starts + np.arange(len(split.starts)), rated
        )

    @classmethod
    def load(cls, folder: Path) -> Optional["Catalogue"]:
        """None for a model directory that has no ids."""
        path = folder / FILE_NAME
        try:
            with np.load(path, allow_pickle=False) as saved:
                if saved["version"] > FORMAT_VERSION:
                    raise DataError(f"{path} is of a later release. Upgrade gradwire.")
                user_ids, item_ids = json.loads(saved["ids"].tobytes())
                return cls(user_ids, item_ids, saved["starts"], saved["rated"])
        except FileNotFoundError:
            return None
        except DataError:
            raise
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise MalformedFile(
                f"{path} cannot be read: {error}. The job's training command writes it anew."
            ) from None

    def save(self, folder: Path) -> None:
        ids = np.frombuffer(json.dumps([self.user_ids, self.item_ids]).encode(), np.uint8)
        with atomic_write(folder / FILE_NAME) as file:
            np.savez(file, version=FORMAT_VERSION, ids=ids, starts=self.starts, rated=self.rated)

    def rated_by(self, user: int) -> np.ndarray:
        return self.rated[self.starts[user] : self.starts[user + 1]]

    def popular(self, count: int) -> np.ndarray:
        """The items that the most users have rated."""
        raters = np.bincount(self.rated, minlength=len(self.item_ids))
        return np.argsort(-raters, kind="stable")[:count]


def rows_by_id(ids: Sequence[str]) -> Dict[str, int]:
    return {name: row for row, name in enumerate(ids)}
