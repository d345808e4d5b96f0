"""Puts a column of times in order, however they are spelled, or says why it cannot."""

import datetime
import math
import re
import warnings
from typing import Callable, Dict, Optional, Sequence

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.ratings.table import import_reader

DATE_ORDERS = ("dmy", "mdy", "ymd")
EARLIEST_UNIX_TIME = 1e8

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)")
_GROUPED_NUMBER = re.compile(r"(\d{1,3}([,.'\s])\d{3}(?:\2\d{3})+)(?:(?!\2)[.,](\d+))?")
_YEAR_LAST = re.compile(r"(\d\d?)([-./ ]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])\.?(.*)")
_YEAR_FIRST_OR_MONTH_NAME = re.compile(
    r"^\d{4}[-./]\d|^\d{8}T|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE
)
_SERIAL_OF_1970, _DAY = 25_569, 86_400


def number_in(text: str) -> Optional[float]:
    """With a decimal point or comma. Not 9.6E+08, whose digits a spreadsheet has cut off."""
    if _NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
    grouped = _GROUPED_NUMBER.fullmatch(text)
    return float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}") if grouped else None


def looks_like_time(text: str) -> bool:
    number = number_in(text)
    if number is not None:
        return number >= EARLIEST_UNIX_TIME
    return bool(_YEAR_LAST.fullmatch(text)) or not math.isnan(_plain_date(text))


def in_one_unit(numbers: np.ndarray) -> np.ndarray:
    """Where Unix seconds stand beside milliseconds or finer units, turns all into seconds."""
    has_seconds = np.any((numbers >= EARLIEST_UNIX_TIME) & (numbers < 1e10))
    # Values between the two ranges show a counter of another kind.
    if has_seconds and np.any(numbers >= 1e11) and not np.any((numbers >= 1e10) & (numbers < 1e11)):
        return _unix_seconds(numbers)
    return numbers


def parse_times(texts: Sequence[str], date_order: str, place: Callable[[int], str]) -> np.ndarray:
    """Numbers in the order of the times, with NaN for a text that is none.

    Args:
        place: names the file and line of the text at a position.
    """
    values = np.array([number_in(text) for text in texts], float)
    is_number = ~np.isnan(values)
    year_last = {}
    for at in np.flatnonzero(~is_number):
        match = _YEAR_LAST.fullmatch(texts[at])
        if match:
            year_last[at] = match
        else:
            values[at] = _plain_date(texts[at])
    if not year_last and np.isnan(values[~is_number]).all():
        values[is_number] = in_one_unit(values[is_number])
        return values
    values[is_number] = _beside_dates(values[is_number])
    if not year_last:
        return values

    orders = [date_order]
    if date_order == "auto":
        may_lead = all(match[2] == "-" and len(match[4]) == 2 for match in year_last.values())
        orders = list(DATE_ORDERS if may_lead else DATE_ORDERS[:2])
    readings = {order: values.copy() for order in orders}
    for order, reading in readings.items():
        for at, match in year_last.items():
            reading[at] = _ordered_date(match[1], match[3], match[4], match[5], order)
    return _only_reading(readings, lambda at: f"{place(at)}: {texts[at]!r}")


def _only_reading(readings: Dict[str, np.ndarray], quote: Callable[[int], str]) -> np.ndarray:
    """The one that fits the whole column. Several may, if they put it in the same order."""
    is_read = {order: ~np.isnan(values) for order, values in readings.items()}
    is_date = np.any(list(is_read.values()), 0)
    fitting = [order for order in readings if is_read[order][is_date].all()]
    if not fitting:
        best = max(readings, key=lambda order: is_read[order].sum())
        at = int(np.argmax(is_date & ~is_read[best]))
        raise DataError(
            f"{quote(at)} has its day and month in another order than other dates of the column. "
            f"Correct it, or use `--set date_order={best}`, which makes it a bad line."
        )
    first, *others = (readings[order] for order in fitting)
    for other in others:
        ranks = [np.unique(one[is_date], return_inverse=True)[1] for one in (first, other)]
        if not np.array_equal(*ranks):
            at = int(np.argmax(is_date & (first != other)))
            remedies = " or ".join(f"`--set date_order={order}`" for order in fitting)
            raise DataError(
                f"{quote(at)} can be read with its day, month and year in several orders, and no "
                f"date in the column settles which. Choose with {remedies}."
            )
    return first


def _unix_seconds(numbers: np.ndarray) -> np.ndarray:
    return numbers / 1000.0 ** np.digitize(numbers, [1e11, 1e14, 1e17])


def _beside_dates(numbers: np.ndarray) -> np.ndarray:
    """Among dates, a number is a spreadsheet's count of days or a Unix time."""
    is_serial = (numbers >= 10_000) & (numbers < 80_000)
    unix = np.where(numbers >= EARLIEST_UNIX_TIME, _unix_seconds(numbers), np.nan)
    return np.where(is_serial, np.round((numbers - _SERIAL_OF_1970) * _DAY, 3), unix)


def _ordered_date(first: str, second: str, third: str, clock: str, order: str) -> float:
    parts = dict(zip(order, map(int, (first, second, third))))
    year = parts["y"]
    if year < 100:
        year += 1900 if year >= 69 else 2000
    try:
        return _plain_date(f"{datetime.date(year, parts['m'], parts['d'])}{clock}")
    except ValueError:
        return math.nan


def _plain_date(text: str) -> float:
    """Unix seconds of a date that starts with its year or names its month. UTC is the default."""
    if not _YEAR_FIRST_OR_MONTH_NAME.search(text):
        return math.nan
    try:
        moment = datetime.datetime.fromisoformat(text[:-1] if text.endswith("Z") else text)
    except ValueError:
        parser = import_reader("dateutil.parser")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # It only warns of a time zone that it ignores.
                # Two defaults show whether it had to make up a part of the date.
                moment, again = (
                    parser.parse(text, default=datetime.datetime(2000 + 4 * n, 1 + 2 * n, 1 + n))
                    for n in (0, 1)
                )
        except (ValueError, OverflowError, Warning):
            return math.nan
        if moment != again:
            return math.nan
    return moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()
