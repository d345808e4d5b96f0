"""What becomes of records that cannot be read."""

from typing import List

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


def require_most_readable(skipped: int, read: int, what: str, example: str = "") -> None:
    """Skipping is for a few bad records, and a result from the rest of many would mislead."""
    if 2 * skipped > read:
        raise DataError(
            f"{skipped:,} of {read:,} {what} cannot be read, and at most half may be skipped. "
            f"{example}".rstrip()
        )
