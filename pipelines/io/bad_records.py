"""What becomes of records that cannot be read."""

import contextlib
from typing import Iterator, List, Optional

from gradwire.errors import DataError


class BadRecords:
    """Raises at the first bad record, or collects them all if they are to be skipped."""

    def __init__(self, skip: bool) -> None:
        self._skip = skip
        self.messages: List[str] = []

    def report(self, message: str) -> None:
        if not self._skip:
            raise DataError(f"{message} (--on-bad-record skip passes over such records.)")
        self.messages.append(message)

    @contextlib.contextmanager
    def reporting(self, place: Optional[str] = None) -> Iterator[None]:
        """Reports a `DataError` that ends the block, with `place` in front."""
        try:
            yield
        except DataError as error:
            self.report(f"{place}: {error}" if place else str(error))


def require_most_readable(skipped: int, read: int, what: str, example: str = "") -> None:
    """Skipping is for a few bad records, and a result from the rest of many would mislead."""
    if 2 * skipped > read:
        raise DataError(
            f"{skipped:,} of {read:,} {what} cannot be read, and at most half may be skipped. "
            f"{example}".rstrip()
        )
